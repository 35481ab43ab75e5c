//! Internal to tierlog: consumers' committed offsets
