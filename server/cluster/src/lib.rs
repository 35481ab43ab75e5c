//! Internal to tierlog: the metadata state machine and its command log
