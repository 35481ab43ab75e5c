//! Internal to tierlog: the log in the bucket, and reads that span both tiers
