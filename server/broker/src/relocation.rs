//! Moves a partition to another data directory.
