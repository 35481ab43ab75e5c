//! What bounds a coordinator's memory and its records.

/// For the names of groups, members, instances, racks and protocols. Stored keys repeat them.
pub const NAME_BYTES: usize = 1024;
pub const GROUPS: usize = 50_000;
/// In one group, with the ids that have been handed out and not yet used.
pub const MEMBERS: usize = 10_000;
/// For one group's members, and again for its assignments, so that both fit one batch.
pub const GROUP_BYTES: usize = 6 << 20;
/// For the members and assignments of all groups.
pub const MEMBERSHIP_BYTES: usize = 128 << 20;
/// For all offsets, pending ones included.
pub const OFFSET_BYTES: usize = 128 << 20;
pub const COMMIT_BYTES: usize = 8 << 20;
/// What is counted for an entry, beside its text.
pub const ENTRY_BYTES: usize = 128;
pub const REGEX_BYTES: usize = 4096;
pub const COMPILED_REGEX_BYTES: usize = 256 << 10;
/// Matching takes memory for each capturing group in each state.
pub const REGEX_CAPTURES: usize = 16;
/// Different ones, in one group.
pub const REGEXES: usize = 100;
