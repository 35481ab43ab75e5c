//! `tierlog dump`: prints stored files and objects. Damage is shown where it lies, and makes the command fail.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tierlog_hot::batch::{self, Header};
use tierlog_hot::format::{self, Document, MAX_DOCUMENT_BYTES};
use tierlog_hot::{checksum, wal};
use tierlog_tier::SegmentIndex;
use tierlog_tier::point::TailObject;

use super::printer::Printer;
use super::source::{Location, Source};
use super::{BucketArgs, segment};
use crate::output::{self, escape, escape_json};

const DOCUMENT_SIGNATURE: &[u8] = b"tierlog ";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Files, URLs such as s3://bucket/key, or with --bucket keys. A journal's folder stands for its current entry;
    /// any other folder is listed
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<String>,
    /// Print each record of a segment too
    #[arg(long)]
    records: bool,
    /// Print one JSON object for each document, batch, record and index entry
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    bucket: BucketArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let mut first_flaw = None;
    for path in &args.paths {
        let (location, name) = locate(&args.bucket, path).await?;
        let Some(source) = resolve(&location, &name, args.json).await? else { continue };
        if !args.json {
            output::line(escape(format!("== {} ({} bytes)", source.name, source.size)))?;
        }
        let mut printer = Printer { name: &source.name, as_json: args.json, flaw: None };
        dump(&source, &mut printer, args.records).await?;
        first_flaw = first_flaw.or(printer.flaw);
    }
    first_flaw.map_or(Ok(()), |flaw| bail!("{flaw}"))
}

async fn locate(bucket: &BucketArgs, path: &str) -> Result<(Location, String)> {
    Ok(match path.split_once("://") {
        Some(("file", path)) => (Location::Disk, path.into()),
        Some((scheme, rest)) => {
            let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
            (Location::Bucket(bucket.open(Some(&format!("{scheme}://{name}"))).await?), key.into())
        }
        None if bucket.bucket.is_some() || (bucket.is_named_elsewhere() && std::fs::metadata(path).is_err()) => {
            (Location::Bucket(bucket.open(None).await?), if path == "." { "" } else { path }.into())
        }
        None => (Location::Disk, path.into()),
    })
}

/// The file that `name` stands for. Lists a folder that is no journal.
async fn resolve(location: &Location, name: &str, as_json: bool) -> Result<Option<Source>> {
    if let Some(source) = location.open(name).await? {
        return Ok(Some(source));
    }
    let (files, folder) = (location.list(name).await?, name.trim_end_matches('/'));
    let is_entry = |(file, _): &(String, u64)| tierlog_tier::audit::sequence_of(folder, file).is_some();
    match files.last() {
        Some((current, _)) if files.iter().all(is_entry) => location.open(current).await,
        _ => files
            .iter()
            .try_for_each(|(file, bytes)| match as_json {
                true => output::json(&json!({ "type": "file", "file": file, "bytes": bytes })),
                false => output::line(escape(format!("{bytes:>12}  {file}"))),
            })
            .map(|()| None),
    }
}

async fn dump(source: &Source, printer: &mut Printer<'_>, with_records: bool) -> Result<()> {
    let is_document = source.read(0..DOCUMENT_SIGNATURE.len() as u64).await? == DOCUMENT_SIGNATURE;
    let file = source.name.rsplit('/').next().unwrap_or_default();
    let extension = file.rsplit_once('.').map_or("", |(_, extension)| extension);
    if !is_document && matches!(extension, "log" | "cut") {
        return segment::dump(source, printer, with_records).await;
    }
    if wal::FILE_NAMES.contains(&file) {
        return write_ahead_log(source, printer).await;
    }
    ensure!(source.size <= MAX_DOCUMENT_BYTES, "{} is too large to be an index or a document", source.name);
    let bytes = source.read(0..source.size).await?;
    // Kafka's indexes count offsets from the one in their name.
    let base = file.split_once('.').and_then(|(stem, _)| stem.parse::<i64>().ok());
    let (offset, position) = (("offset", 4, base.unwrap_or(0)), ("position", 4, 0));
    match extension {
        _ if is_document => documents(&bytes, printer),
        "index" if base.is_some() => entries(&bytes, printer, &[offset, position]),
        "timeindex" if base.is_some() => entries(&bytes, printer, &[("timestamp", 8, 0), offset]),
        "txnindex" => {
            let wide = ["producer_id", "first_offset", "marker_offset", "stable_offset"].map(|name| (name, 8, 0));
            entries(&bytes, printer, &[&[("version", 2, 0)], &wide[..]].concat())
        }
        "metadata" => printer.item("text", &[("text", segment::bytes_value(Some(&bytes)))]),
        _ => bail!("{} is no segment, index or tierlog document, or its start is damaged", source.name),
    }
}

async fn write_ahead_log(source: &Source, printer: &mut Printer<'_>) -> Result<()> {
    let heading = source.read(0..wal::HEADING_LEN).await?;
    documents(heading.split(|&byte| byte == 0).next().unwrap_or_default(), printer)?;
    let mut printed = Ok(());
    let read = wal::read_entries(Arc::new(File::open(&source.name)?), Path::new(&source.name), |entry| {
        let wal::Entry { name, base_offset, position, bytes } = entry;
        let numbers = [("segment", json!(base_offset)), ("position", json!(position)), ("bytes", json!(bytes.len()))];
        if printed.is_ok() {
            printed = printer.item("entry", &[&[("partition", json!(name))], &numbers[..]].concat());
        }
    });
    printed.and_then(|()| Ok(read?))
}

/// `layout` has the name, the width and the base of each number in an entry.
fn entries(bytes: &[u8], printer: &mut Printer<'_>, layout: &[(&str, usize, i64)]) -> Result<()> {
    let entries = bytes.chunks_exact(layout.iter().map(|(_, width, _)| width).sum());
    let whole_bytes = bytes.len() - entries.remainder().len();
    // Kafka leaves the unused end of an index zeroed.
    for mut entry in entries.filter(|entry| entry.iter().any(|&byte| byte != 0)) {
        let field = |&(name, width, base): &(_, usize, i64)| {
            (name, json!(base.saturating_add(bytes::Buf::get_int(&mut entry, width))))
        };
        printer.item("entry", &layout.iter().map(field).collect::<Vec<_>>())?;
    }
    if whole_bytes < bytes.len() { printer.damage(whole_bytes as u64, "the last entry is cut short") } else { Ok(()) }
}

fn runs(tail: &TailObject) -> Value {
    let runs = tail.runs.iter().map(|((topic_id, partition), run)| {
        let headers = Vec::from_iter(batch::batches(run).map_while(Result::ok).map(|batch| batch.header));
        json!({
            "topic_id": topic_id.simple().to_string(),
            "partition": partition,
            "base_offset": headers.first().map(|first| first.base_offset),
            "end_offset": headers.last().map(Header::end_offset),
            "batches": headers.len(),
            "bytes": run.len(),
        })
    });
    json!({ "runs": Vec::from_iter(runs) })
}

/// Any kind and any version: the envelope is the same for all.
fn documents(mut bytes: &[u8], printer: &mut Printer<'_>) -> Result<()> {
    let mut position = 0;
    let line_len = |bytes: &[u8]| bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |at| at + 1);
    while !bytes.is_empty() {
        let (heading, rest) = bytes.split_at(line_len(bytes));
        let words = String::from_utf8_lossy(heading);
        let ["tierlog", kind, version, checksum, ref length @ ..] = words.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return printer.damage(position, "no document starts here");
        };
        let binary_len = length.first().and_then(|length| length.parse::<usize>().ok());
        let body = &rest[..binary_len.map_or_else(|| line_len(rest), |len| len.saturating_add(1).min(rest.len()))];
        let (whole, json) = (&bytes[..heading.len() + body.len()], body.strip_suffix(b"\n").unwrap_or_default());
        let document = match binary_len {
            None => serde_json::from_slice::<Value>(json).map_err(|error| error.to_string()),
            Some(_) if kind == SegmentIndex::KIND => {
                format::decode::<SegmentIndex>(whole).map(|index| json!(index)).map_err(|error| error.to_string())
            }
            Some(_) if kind == TailObject::KIND => {
                TailObject::decode(printer.name, whole).map(|tail| runs(&tail)).map_err(|error| error.to_string())
            }
            Some(len) => Ok(json!({ "bytes": len })),
        };
        let version = version.parse::<u32>().map_or(json!(version), Value::from);
        let fields = [("kind", json!(kind)), ("version", version)];
        match &document {
            Ok(body) if printer.as_json => {
                printer.item("document", &[&fields[..], &[("body", body.clone())]].concat())?
            }
            Ok(body) => {
                printer.item("document", &fields)?;
                output::line(format!("{body:#}").lines().map(escape_json).collect::<Vec<_>>().join("\n"))?;
            }
            Err(_) => printer.item("document", &fields)?,
        }
        if u32::from_str_radix(checksum, 16) != Ok(checksum::crc32c(json)) {
            printer.damage(position, "the document fails its checksum")?;
        } else if let Err(error) = document {
            printer.damage(position, error)?;
        }
        (position, bytes) = (position + whole.len() as u64, &bytes[whole.len()..]);
    }
    Ok(())
}
