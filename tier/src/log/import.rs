//! Fills an empty log with history from elsewhere.
