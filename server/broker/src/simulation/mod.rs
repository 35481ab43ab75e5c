//! The whole broker under faults, from a seed.
