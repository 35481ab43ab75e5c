//! `tierlog flush`.

use anyhow::Result;
use serde::Deserialize;

use crate::output::{self, count, size};
use crate::progress::Progress;
use crate::server::Server;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Without a topic: every topic, and the server's metadata
    topic: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(Deserialize)]
struct Flushed {
    partitions: u64,
    uploaded_bytes: u64,
}

pub async fn run(args: Args) -> Result<()> {
    let path = args.topic.as_deref().map_or(Ok("/v1".to_owned()), crate::http::topic_path)? + "/flush";
    let http = args.server.http().await?;
    let answer = {
        let _progress = Progress::spinner("Uploading", false);
        http.post(&path).await?
    };
    let Flushed { partitions, uploaded_bytes } = Flushed::deserialize(&answer)?;
    let scope = args.topic.map_or("Everything".to_owned(), |topic| format!("Topic {topic}"));
    let (partitions, uploaded) = (count(partitions, "partition"), size(uploaded_bytes));
    output::report(args.json, &answer, format!("{scope} is in the bucket ({partitions}, {uploaded} uploaded now)."))
}
