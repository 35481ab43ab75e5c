//! The server's HTTP routes.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cluster::CONNECT_TIMEOUT;
use crate::server::Address;

const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Debug, Deserialize)]
pub struct Identity {
    pub cluster_id: String,
    pub kafka_address: String,
}

#[derive(Deserialize)]
struct Failure {
    error: String,
}

pub struct Http {
    address: Address,
    timeout: Duration,
    client: reqwest::Client,
}

impl Http {
    pub fn new(address: Address, timeout: Duration) -> Result<Self> {
        // The server is reached directly, as over the Kafka protocol, and a machine without CA certificates will do.
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_certs_only([])
            .connect_timeout(CONNECT_TIMEOUT.min(timeout))
            .build()?;
        Ok(Self { address, timeout, client })
    }

    pub async fn identity(&self) -> Result<Identity> {
        self.get("/v1/cluster").await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.exchange(self.client.get(format!("http://{}{path}", self.address)).timeout(self.timeout)).await
    }

    /// The server answers when the work is done, so this waits for as long as that takes.
    pub async fn post<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.exchange(self.client.post(format!("http://{}{path}", self.address))).await
    }

    async fn exchange<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let address = &self.address;
        let unreachable = |error: reqwest::Error| {
            let cause = anyhow::Error::new(error).root_cause().to_string();
            anyhow!(
                "no answer from http://{address}: {cause}; check that `tierlog serve` runs with its HTTP listener \
                 there, or give another --server"
            )
        };
        let not_tierlog = || format!("http://{address} is not a tierlog HTTP listener; check --server");
        let mut response = request.send().await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            ensure!(body.len() + chunk.len() <= MAX_BODY_BYTES, not_tierlog());
            body.extend_from_slice(&chunk);
        }
        if response.status().is_success() {
            return serde_json::from_slice(&body).ok().with_context(not_tierlog);
        }
        match serde_json::from_slice(&body) {
            Ok(Failure { error }) => bail!(error),
            Err(_) => bail!("{} (it answered {})", not_tierlog(), response.status()),
        }
    }
}

/// The route of a topic. A legal name needs no escaping, and another could lead to a different route.
pub fn topic_path(topic: &str) -> Result<String> {
    crate::topic::check_name(topic)?;
    Ok(format!("/v1/topics/{topic}"))
}
