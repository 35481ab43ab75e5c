//! Scripts that read an export. They hold no credentials: each reader takes those from its own environment.

use serde::Serialize;

use super::Status;
use crate::output::escape_json;

const AWS_CREDENTIALS: &str = "Credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.";

const DUCKDB_DAYS: &str = "SELECT kafka_date, count(*) FROM records GROUP BY 1 ORDER BY 1;\n";
const DUCKDB_LATEST: &str = "\
CREATE OR REPLACE VIEW latest AS FROM records WHERE key IS NOT NULL OR key_bytes IS NOT NULL
  QUALIFY kafka_offset = max(kafka_offset) OVER (PARTITION BY kafka_partition, key, key_bytes)
    AND (value IS NOT NULL OR value_bytes IS NOT NULL);
SELECT key, value FROM latest LIMIT 10;
";

const POLARS_DAYS: &str = "print(records.group_by(\"kafka_date\").len().sort(\"kafka_date\").collect())\n";
const POLARS_LATEST: &str = r#"latest = records.filter(
    pl.col("kafka_offset") == pl.col("kafka_offset").max().over("kafka_partition", "key", "key_bytes"),
    pl.col("key").is_not_null() | pl.col("key_bytes").is_not_null(),
    pl.col("value").is_not_null() | pl.col("value_bytes").is_not_null())
print(latest.select("key", "value").head(10).collect())
"#;

/// Each defines `records` and, for a compacted topic, `latest`.
#[derive(Debug, Serialize)]
pub struct Queries {
    pub duckdb: String,
    pub polars: String,
}

impl Queries {
    /// `None` while there are no files, since readers refuse an empty folder.
    pub(super) fn of(status: &Status) -> Option<Self> {
        (status.files > 0).then(|| Self { duckdb: duckdb(status), polars: polars(status) })
    }
}

fn duckdb(status: &Status) -> String {
    let mut script = String::new();
    if status.url.starts_with("s3://") {
        let scope = sql_text(&format!("{}/", status.url));
        script += &format!("-- {AWS_CREDENTIALS}\nCREATE OR REPLACE SECRET tierlog (TYPE s3, SCOPE {scope}");
        if let Some(region) = &status.region {
            script += &format!(", REGION {}", sql_text(region));
        }
        if let Some((scheme, host)) = status.endpoint.as_ref().and_then(|endpoint| endpoint.split_once("://")) {
            script += &format!(",\n  ENDPOINT {}, URL_STYLE 'path', USE_SSL {}", sql_text(host), scheme == "https");
        }
        script += ");\n";
    } else if status.url.contains("://") {
        script += "-- First give DuckDB this store's credentials with CREATE SECRET.\n";
    }
    let files = sql_text(&format!("{}/data/*/*.parquet", literal_in_glob(&status.url)));
    script += &format!("CREATE OR REPLACE VIEW records AS FROM {files};\n");
    script + DUCKDB_DAYS + if status.compacted { DUCKDB_LATEST } else { "" }
}

fn polars(status: &Status) -> String {
    let mut options = Vec::new();
    options.extend(status.region.as_ref().map(|region| format!("\"aws_region\": {}", python_text(region))));
    if let Some(endpoint) = &status.endpoint {
        options.push(format!("\"aws_endpoint_url\": {}", python_text(endpoint)));
        options.extend(endpoint.starts_with("http://").then(|| "\"aws_allow_http\": \"true\"".into()));
    }
    let folder = python_text(&format!("{}/data/", status.url));
    let mut script =
        format!("import polars as pl\nrecords = pl.scan_parquet({folder}, hive_partitioning=True, glob=False");
    if !options.is_empty() {
        script += &format!(",\n    storage_options={{{}}}", options.join(", "));
    }
    script + ")\n" + POLARS_DAYS + if status.compacted { POLARS_LATEST } else { "" }
}

fn literal_in_glob(text: &str) -> String {
    text.chars().map(|c| if "*?[".contains(c) { format!("[{c}]") } else { c.into() }).collect()
}

fn sql_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A JSON string is a Python one too.
fn python_text(text: &str) -> String {
    escape_json(&serde_json::Value::from(text).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_http_endpoint_turns_tls_off() {
        let scripts = |endpoint: Option<&str>| {
            let (url, region) = ("s3://lake/export/t".into(), Some("eu-west-1".into()));
            let status = Status { url, region, endpoint: endpoint.map(String::from), files: 1, ..Status::default() };
            Queries::of(&status).map(|queries| queries.duckdb + &queries.polars).unwrap()
        };
        let (amazon, secure) = (scripts(None), scripts(Some("https://s3.example")));
        assert!(amazon.contains("REGION 'eu-west-1');") && !amazon.to_lowercase().contains("endpoint"));
        assert!(secure.contains("ENDPOINT 's3.example', URL_STYLE 'path', USE_SSL true"));
        assert!(!secure.contains("allow_http") && scripts(Some("http://s3.example")).contains("allow_http"));
    }
}
