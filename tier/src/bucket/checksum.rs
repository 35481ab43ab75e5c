//! The cheapest way to have S3 check a large upload.
//!
//! Signing a payload costs a SHA-256 pass, which is most of an upload's CPU. A CRC-64 under the signature guards the
//! bytes as well, but only on a store that checks it; others ignore the header or refuse it. So the first large upload
//! of a process finds out, and any doubt leaves payloads signed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use super::Bucket;
use super::connect::{RawError, S3};
use super::prepare::PROBE_PREFIX;

const PROBE_BODY: &str = "probe";
/// No checksum of `PROBE_BODY`.
const WRONG_CHECKSUM: &str = "AAAAAAAAAAE=";

impl Bucket {
    /// The store for multipart uploads.
    pub(super) async fn bulk_store(&self) -> &Arc<dyn ObjectStore> {
        let Some(s3) = self.s3() else { return &self.0.store };
        let probe = async || {
            let key = format!("{PROBE_PREFIX}/{:032x}", fastrand::u128(..));
            let outcome = tokio::time::timeout(self.0.timeout, self.probe_checksums(s3, &key)).await;
            self.delete(&[key]).await.ok();
            let outcome = outcome.unwrap_or_else(|elapsed| Err(elapsed.into()));
            match &outcome {
                Ok(_) => tracing::info!("the store checks CRC-64 checksums, so large uploads carry those"),
                Err(reason) => tracing::info!(reason = reason.to_string(), "large uploads are signed with SHA-256"),
            }
            outcome.ok()
        };
        s3.checksummed.get_or_init(probe).await.as_ref().unwrap_or(&self.0.store)
    }

    async fn probe_checksums(&self, s3: &S3, key: &str) -> Result<Arc<dyn ObjectStore>, RawError> {
        let store = s3.store(true)?;
        self.stats().puts.fetch_add(4, Relaxed);
        let wrong = [("x-amz-checksum-crc64nvme", WRONG_CHECKSUM)];
        let status = s3.put_raw(Some(key), &wrong, PROBE_BODY.into()).await?;
        if status != http::StatusCode::BAD_REQUEST {
            return Err(format!("a wrong checksum got the answer {status}").into());
        }
        let mut upload = store.put_multipart(&Path::from(key)).await?;
        let sent = async {
            upload.put_part(PROBE_BODY.into()).await?;
            upload.complete().await
        };
        if let Err(error) = sent.await {
            upload.abort().await.ok();
            return Err(error.into());
        }
        Ok(store)
    }
}
