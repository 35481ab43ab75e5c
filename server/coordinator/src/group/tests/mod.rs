mod clients;
mod host;
mod limits;
mod offsets;
mod records;
mod simulation;
mod timers;
