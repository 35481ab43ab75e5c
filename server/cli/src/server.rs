//! The one address that every subcommand takes, and the way from it to the server's other listener.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cluster::{Cluster, Resource};
use crate::http::Http;

const KAFKA_PORT: u16 = 9092;
const HTTP_PORT: u16 = 9644;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Server {
    /// HOST:PORT of the Kafka listener, or http://HOST:PORT of the HTTP listener
    #[arg(
        short = 'b',
        long = "server",
        visible_alias = "bootstrap-server",
        env = "TIERLOG_SERVER",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:9092",
        value_parser = Listener::parse
    )]
    listener: Listener,
    /// How long to wait for an answer, and to retry when the server goes away
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
}

impl Server {
    pub async fn kafka(&self) -> Result<Cluster> {
        let given = match &self.listener {
            Listener::Kafka(address) => return Cluster::connect(address.clone(), self.timeout).await,
            Listener::Http(address) => address,
        };
        let identity = Http::new(given.clone(), self.timeout)?.identity().await?;
        let address = Address::announced(&identity.kafka_address, given)?;
        let mut cluster = Cluster::connect(address.clone(), self.timeout).await?;
        ensure!(
            cluster.id().await? == identity.cluster_id,
            "{address} is not the Kafka listener of the server at http://{given}; give that listener with --server"
        );
        Ok(cluster)
    }

    pub async fn http(&self) -> Result<Http> {
        let given = match &self.listener {
            Listener::Http(address) => return Http::new(address.clone(), self.timeout),
            Listener::Kafka(address) => address,
        };
        let mut cluster = self.kafka().await?;
        let cluster_id = cluster.id().await?;
        let settings = cluster.settings(Resource::Broker).await?;
        let announced = settings
            .value("http.listener")
            .with_context(|| format!("the server at {given} has no HTTP listener; is it tierlog?"))?;
        let address = Address::announced(announced, given)?;
        let http = Http::new(address.clone(), self.timeout)?;
        // A remote server's loopback address leads to this machine, perhaps to another tierlog.
        ensure!(
            http.identity().await?.cluster_id == cluster_id,
            "{address} is not the HTTP listener of the server at {given}; give that listener with --server http://HOST:PORT"
        );
        Ok(http)
    }
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    crate::time::parse_duration(text)
        .filter(|timeout| (Duration::from_secs(1)..=Duration::from_hours(7 * 24)).contains(timeout))
        .ok_or("write a duration from 1s to 7d, such as 30s or 5m")
}

#[derive(Debug, Clone, PartialEq)]
enum Listener {
    Kafka(Address),
    Http(Address),
}

impl Listener {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("plaintext", text.trim()));
        match scheme.to_ascii_lowercase().as_str() {
            "plaintext" => Address::parse(rest, KAFKA_PORT).map(Self::Kafka),
            "http" => Address::parse(rest.trim_end_matches('/'), HTTP_PORT).map(Self::Http),
            _ => None,
        }
        .ok_or("write one address, as HOST:PORT or http://HOST:PORT")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok()?),
            _ => (text, default_port),
        };
        let host = match host.strip_prefix('[') {
            Some(bracketed) => bracketed.strip_suffix(']').filter(|host| host.parse::<IpAddr>().is_ok())?,
            None if !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) => host,
            None => return None,
        };
        Some(Self { host: host.to_owned(), port })
    }

    /// Where to find a listener that the server, reached at `known`, says is bound to `text`.
    fn announced(text: &str, known: &Self) -> Result<Self> {
        let address =
            Self::parse(text, 0).with_context(|| format!("the server at {known} names {text} as an address"))?;
        let is_wildcard = address.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
        Ok(if is_wildcard { Self { host: known.host.clone(), ..address } } else { address })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(host: &str, port: u16) -> Address {
        Address { host: host.to_owned(), port }
    }

    #[test]
    fn the_scheme_picks_the_listener_and_its_default_port() {
        assert_eq!(Listener::parse("logs"), Ok(Listener::Kafka(address("logs", 9092))));
        assert_eq!(Listener::parse(" PLAINTEXT://[::1]:1 "), Ok(Listener::Kafka(address("::1", 1))));
        assert_eq!(Listener::parse("http://[::1]/"), Ok(Listener::Http(address("::1", 9644))));
        for text in ["", "a:1,b:2", "a:99999", "::1", "https://a", "http://a/path", "http://user@a", "[a]:1"] {
            assert!(Listener::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_wildcard_listener_is_reached_through_the_known_host() {
        let found = |text| Address::announced(text, &address("::1", 9092)).unwrap().to_string();
        assert_eq!([found("0.0.0.0:1"), found("[::]:2"), found("logs:3")], ["[::1]:1", "[::1]:2", "logs:3"]);
    }
}
