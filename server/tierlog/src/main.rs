//! The `tierlog` binary: the server's listeners, and the command line.

mod http;
mod kafka;
mod logging;
mod serve;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// A Kafka-compatible log service that keeps its history in an S3-compatible bucket
#[derive(Parser)]
#[command(name = "tierlog", version)]
enum Command {
    /// Run the service
    Serve(serve::Args),
    #[command(flatten)]
    Client(tierlog_cli::Command),
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(std::io::stderr(), "error: {error:#}").ok();
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(args) => serve::run(args),
        Command::Client(command) => {
            let runtime = tokio::runtime::Runtime::new()?;
            let outcome = runtime.block_on(tierlog_cli::run(command));
            // A thread may still be waiting for standard input.
            runtime.shutdown_background();
            outcome
        }
    }
}
