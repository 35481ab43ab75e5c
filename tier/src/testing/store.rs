//! An object store in memory that fails in the ways that real ones do.
//!
//! A [`FaultyStore`] is one process's connection: its faults and its request log are its own, and its clones'. The
//! objects, and the requests that are yet to land, are shared with every handle made by [`FaultyStore::another`].
//! Latency and hangs run on tokio's clock, so tests that use them should pause it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetRange, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::bucket::Bucket;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    Get,
    Put,
    List,
    Delete,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    /// An error, and no effect.
    Fail,
    /// The effect, and then an error.
    LoseReply,
    /// An error now, and the effect at [`FaultyStore::land_late`].
    Late,
    /// No effect and no answer.
    Hang,
    /// Neither effect nor answer until [`FaultyStore::resume`].
    Pause,
    /// The effect now, and the answer at [`FaultyStore::resume`].
    PauseReply,
    /// The effect and the answer after this long.
    Delay(Duration),
    /// The effect now, and the answer after this long.
    DelayReply(Duration),
}

impl Fault {
    /// The faults that answer at once.
    pub const ERRORS: &[Self] = &[Self::Fail, Self::LoseReply, Self::Late];
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub operation: Operation,
    /// For a listing, the prefix. Each key of a bulk delete is a request of its own.
    pub key: String,
    /// The size of a write, or of a ranged read.
    pub bytes: u64,
}

/// What a request did to an object.
#[derive(Debug)]
pub enum Change {
    Put(Bytes),
    Delete,
}

type Observer = Arc<dyn Fn(&str, Change) + Send + Sync>;
type Script = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Clone, Default)]
pub struct FaultyStore {
    objects: Arc<InMemory>,
    late: Arc<Mutex<Vec<BoxFuture<'static, ()>>>>,
    connection: Arc<Mutex<Connection>>,
    resumed: Arc<Notify>,
}

#[derive(Default)]
struct Connection {
    script: Option<Script>,
    observer: Option<Observer>,
    latency: Duration,
    /// How many more requests reach the store.
    requests_left: Option<usize>,
    log: Vec<Request>,
}

impl FaultyStore {
    /// The time-out of [`bucket`](Self::bucket).
    pub const TIMEOUT: Duration = Duration::from_secs(30);

    /// A healthy connection to the same objects.
    pub fn another(&self) -> Self {
        Self { objects: self.objects.clone(), late: self.late.clone(), ..Self::default() }
    }

    pub fn bucket(&self) -> Bucket {
        Bucket::over(Arc::new(self.clone()), "memory://test", Self::TIMEOUT)
    }

    /// Lets `script` choose each request's fault, in place of any earlier choice.
    pub fn script(&self, script: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.connection.lock().script = Some(Box::new(script));
    }

    /// Tells `observer` of each of this connection's writes and deletes at the moment when it takes effect.
    pub fn observe(&self, observer: impl Fn(&str, Change) + Send + Sync + 'static) {
        self.connection.lock().observer = Some(Arc::new(observer));
    }

    /// Gives a share of all requests one of `faults`.
    pub fn fail_randomly(&self, seed: u64, share: f64, faults: &'static [Fault]) {
        let mut rng = fastrand::Rng::with_seed(seed);
        self.script(move |_| rng.choice(faults).copied().filter(|_| rng.f64() < share));
    }

    /// Gives `fault` to the next request of that kind whose key contains `key_part`.
    pub fn fail_once(&self, operation: Operation, key_part: &str, fault: Fault) {
        let (key_part, mut fault) = (key_part.to_owned(), Some(fault));
        self.script(move |request| {
            fault.take_if(|_| request.operation == operation && request.key.contains(&key_part))
        });
    }

    /// Ends scripted and random faults. A dead connection stays dead.
    pub fn heal(&self) {
        self.connection.lock().script = None;
    }

    /// As if the process were killed: `requests` more take effect, the last without a reply, and all others fail.
    pub fn die_after(&self, requests: usize) {
        self.connection.lock().requests_left = Some(requests);
    }

    pub fn is_dead(&self) -> bool {
        self.connection.lock().requests_left == Some(0)
    }

    pub fn set_latency(&self, latency: Duration) {
        self.connection.lock().latency = latency;
    }

    /// Lets the requests go on that are paused now.
    pub fn resume(&self) {
        self.resumed.notify_waiters();
    }

    /// Lets the late requests of all connections take effect, the newest first.
    pub fn land_late(&self) {
        let late = std::mem::take(&mut *self.late.lock());
        late.into_iter().rev().for_each(at_once);
    }

    /// This connection's requests since the log was last taken, failed ones included.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.connection.lock().log)
    }

    /// How many requests of a kind are in the log.
    pub fn count(&self, operation: Operation) -> usize {
        self.connection.lock().log.iter().filter(|request| request.operation == operation).count()
    }

    /// Every key, in order. This and the next three methods are neither logged nor faulty.
    pub fn keys(&self) -> Vec<String> {
        let keys = self.objects.list(None).map_ok(|object| object.location.into());
        at_once(keys.try_collect()).expect("a listing")
    }

    pub fn object(&self, key: &str) -> Option<Bytes> {
        at_once(self.objects.get(&key.into()).and_then(GetResult::bytes)).ok()
    }

    pub fn set_object(&self, key: &str, bytes: impl Into<Bytes>) {
        at_once(self.objects.put(&key.into(), bytes.into().into())).expect("a write");
    }

    pub fn remove_object(&self, key: &str) {
        at_once(self.objects.delete(&key.into())).expect("a delete");
    }

    fn reporter<T>(&self, key: &Path, change: Change) -> impl FnOnce(&T) + Send + use<T> {
        let (observer, key) = (self.connection.lock().observer.clone(), key.clone());
        move |_| observer.map_or((), |observer| observer(key.as_ref(), change))
    }

    fn admit(&self, request: Request) -> (Option<Fault>, Duration) {
        let connection = &mut *self.connection.lock();
        let fault = match connection.requests_left {
            Some(0) => Some(Fault::Fail),
            Some(1) => Some(Fault::LoseReply),
            _ => connection.script.as_mut().and_then(|script| script(&request)),
        };
        connection.requests_left = connection.requests_left.map(|left| left.saturating_sub(1));
        connection.log.push(request);
        (fault, connection.latency)
    }

    async fn serve<T: Send + 'static, F>(
        self,
        (operation, key, bytes): (Operation, Path, u64),
        effect: impl FnOnce(Arc<InMemory>, Path) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (fault, latency) = self.admit(Request { operation, key: key.to_string(), bytes });
        let effect = effect(self.objects.clone(), key);
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        match fault {
            None => return effect.await,
            Some(Fault::Fail) => {}
            Some(Fault::LoseReply) => drop(effect.await),
            Some(Fault::Late) => self.late.lock().push(effect.map(drop).boxed()),
            Some(Fault::Hang) => std::future::pending().await,
            Some(Fault::Pause) => return self.resumed.notified().then(|()| effect).await,
            Some(Fault::PauseReply) => {
                let reply = effect.await;
                self.resumed.notified().await;
                return reply;
            }
            Some(Fault::Delay(delay)) => return tokio::time::sleep(delay).then(|()| effect).await,
            Some(Fault::DelayReply(delay)) => {
                let reply = effect.await;
                tokio::time::sleep(delay).await;
                return reply;
            }
        }
        Err(Error::Generic { store: "faulty", source: "the connection was reset".into() })
    }
}

fn at_once<T>(request: impl Future<Output = T>) -> T {
    request.now_or_never().expect("a store in memory never waits")
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, key: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let request = (Operation::Put, key.clone(), payload.content_length() as u64);
        // A copy, so that a small object does not keep its writer's whole buffer.
        let bytes = Bytes::copy_from_slice(&Bytes::from(payload));
        let report = self.reporter(key, Change::Put(bytes.clone()));
        let put = |objects: Arc<InMemory>, key| async move { objects.put_opts(&key, bytes.into(), options).await };
        self.clone().serve(request, |objects, key| put(objects, key).inspect_ok(report)).await
    }

    async fn put_multipart_opts(&self, key: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.clone().serve((Operation::Put, key.clone(), 0), |_, _| async { Ok(()) }).await?;
        Ok(Box::new(Upload { store: self.clone(), key: key.clone(), parts: Vec::new() }))
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        let bytes = if let Some(GetRange::Bounded(range)) = &options.range { range.end - range.start } else { 0 };
        let request = (Operation::Get, key.clone(), bytes);
        self.clone().serve(request, |objects, key| async move { objects.get_opts(&key, options).await }).await
    }

    fn delete_stream(&self, keys: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = |objects: Arc<InMemory>, key| async move { objects.delete(&key).await.map(|()| key) };
        let serve = move |key| {
            let report = store.reporter(&key, Change::Delete);
            store.clone().serve((Operation::Delete, key, 0), move |all, key| delete(all, key).inspect_ok(report))
        };
        keys.and_then(serve).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let request = (Operation::List, prefix.cloned().unwrap_or_default(), 0);
        let listing = self.clone().serve(request, |objects, prefix| async move { Ok(objects.list(Some(&prefix))) });
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let request = (Operation::List, prefix.cloned().unwrap_or_default(), 0);
        self.clone().serve(request, |objects, key| async move { objects.list_with_delimiter(Some(&key)).await }).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let (from, request) = (from.clone(), (Operation::Put, to.clone(), 0));
        self.clone().serve(request, |objects, to| async move { objects.copy_opts(&from, &to, options).await }).await
    }
}

#[derive(Debug)]
struct Upload {
    store: FaultyStore,
    key: Path,
    parts: Vec<Bytes>,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let request = (Operation::Put, self.key.clone(), part.content_length() as u64);
        self.parts.extend(part);
        self.store.clone().serve(request, |_, _| async { Ok(()) }).boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let whole = Bytes::from(std::mem::take(&mut self.parts).concat());
        let report = self.store.reporter(&self.key, Change::Put(whole.clone()));
        let put = |objects: Arc<InMemory>, key| async move { objects.put(&key, whole.into()).await.inspect(report) };
        self.store.clone().serve((Operation::Put, self.key.clone(), 0), put).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.store.clone().serve((Operation::Delete, self.key.clone(), 0), |_, _| async { Ok(()) }).await
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("FaultyStore")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}
