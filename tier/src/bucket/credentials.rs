//! Lends the standard AWS credential chain to `object_store`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

/// Credentials are looked up again this long before they expire, and this often if they never do.
const REFRESH_MARGIN: Duration = Duration::from_secs(300);
const MIN_REFRESH_PAUSE: Duration = Duration::from_secs(10);

pub(super) const NONE_FOUND: &str = "no usable AWS credentials were found";

/// The chain has no cache of its own.
#[derive(Debug)]
pub(super) struct ChainCredentials {
    chain: SharedCredentialsProvider,
    cached: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

impl ChainCredentials {
    pub fn new(chain: SharedCredentialsProvider) -> Self {
        Self { chain, cached: Mutex::new(None) }
    }
}

#[async_trait::async_trait]
impl CredentialProvider for ChainCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let none_found = || object_store::Error::Generic { store: "S3", source: NONE_FOUND.into() };
        let mut cached = self.cached.lock().await;
        let now = SystemTime::now();
        if let Some((credential, _)) = cached.as_ref().filter(|(_, refresh_at)| now < *refresh_at) {
            return Ok(credential.clone());
        }
        let found = self.chain.provide_credentials().await.map_err(|error| {
            tracing::debug!(?error, "the AWS credential chain failed");
            none_found()
        })?;
        // The signer panics on what cannot go into an HTTP header.
        if [found.access_key_id(), found.session_token().unwrap_or_default()].concat().contains(char::is_control) {
            return Err(none_found());
        }
        let credential = Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(Into::into),
        });
        let refresh_at = found.expiry().map_or(now + REFRESH_MARGIN, |expiry| expiry - REFRESH_MARGIN);
        *cached = Some((credential.clone(), refresh_at.max(now + MIN_REFRESH_PAUSE)));
        Ok(credential)
    }
}
