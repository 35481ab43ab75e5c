//! Internal to tierlog: broker and topic settings
