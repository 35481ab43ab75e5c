//! Internal to tierlog: the subcommands that talk to a running server
