//! Internal to tierlog: the running service without sockets
