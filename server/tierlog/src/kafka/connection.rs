//! One client connection.
//!
//! Requests take effect, and are answered, in the order that they arrive. Produce requests are pipelined: the next is
//! appended while earlier ones wait for their sync, so that they share it. Any other request waits for those answers.
//! Reading pauses while too much awaits replication (`window`).
//! A client that is over its quota is answered at once, with the time for which nothing more is then read from it.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use futures::FutureExt;
use tierlog_broker::access::{Identity, Principal, QuotaKind};
use tierlog_settings::{Address, Listener};
use tierlog_wire::messages::ApiKey;
use tierlog_wire::{Header, WireError, decode_header, decode_request, fetch};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Server;
use super::api::{self, Context, PendingProduce};
use super::frames::{FREE_BYTES, Next, PACE_CHECK, PREFIX_LEN};
use super::link::Link;
use super::login::{self, Session};
use super::memory::{PIECE_BYTES, RequestMemory};
use super::quotas::{Account, Throttle};
use super::window::ReplicationWindow;
use crate::net::{Arrival, Stream, Ticket, complain};

/// Reading pauses while the answers that wait cover this many partitions.
const MAX_PENDING_PARTITIONS: usize = 1024;
const HANG_UP_CHECK: Duration = Duration::from_secs(1);
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// Long enough for a tool that only asks how the cluster is.
const MAX_STRANDED: Duration = Duration::from_secs(1);
const QUOTA_CHECK: Duration = Duration::from_millis(250);

struct Connection<'a> {
    context: Context,
    listener: &'a Listener,
    link: Link<'a>,
    /// Until the client has logged in, or without SASL has sent a request.
    ticket: Option<Ticket>,
    session: Option<Session>,
    throttle: Throttle,
    pending: VecDeque<PendingProduce>,
    pending_partitions: usize,
    window: ReplicationWindow,
    /// When the client first asked this node for others while it was fenced.
    stranded_since: Option<Instant>,
}

pub async fn serve(server: Arc<Server>, arrival: Arrival) {
    let peer = arrival.peer;
    let outcome = async {
        let mut connection = Box::pin(within_setup_time(&server, Connection::open(&server, arrival))).await?;
        let socket = connection.link.stream.socket().as_raw_fd();
        let outcome = server.stuck.watch(socket, std::pin::pin!(connection.run())).await;
        connection.link.stream.close();
        outcome
    };
    match outcome.await {
        Ok(()) => {}
        Err(error) if error.is::<std::io::Error>() => tracing::debug!(%peer, %error, "lost a connection"),
        Err(error) => complain("closed a connection", peer, error),
    }
}

async fn within_setup_time<T>(server: &Server, setup: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = Duration::from_millis(server.broker.node.config().connections.setup_ms);
    timeout(limit, setup).await.map_err(|_| anyhow!("TLS and login took longer than connections.max.setup.ms"))?
}

impl<'a> Connection<'a> {
    async fn open(server: &'a Server, arrival: Arrival) -> Result<Self> {
        let (ticket, socket) = (arrival.ticket(), arrival.socket);
        let listener = &server.broker.node.config().listeners[arrival.listener];
        socket.set_nodelay(true)?;
        let advertised = match &listener.advertised {
            Some(advertised) => advertised.clone(),
            None if listener.address.is_wildcard() => {
                Address { host: socket.local_addr()?.ip().to_canonical().to_string(), port: listener.address.port }
            }
            None => listener.address.clone(),
        };
        let (stream, certified) = match server.tls.as_ref().filter(|_| listener.protocol.is_tls()) {
            Some(tls) => tls.accept(socket, listener.client_auth).await?,
            None => (Stream::Plain(socket), None),
        };
        let principal = certified.map_or_else(Principal::anonymous, |user| Principal::user(&user));
        let mut context = Context {
            broker: server.broker.clone(),
            fetch_sessions: server.fetch_sessions.clone(),
            advertised,
            listener: arrival.listener,
            identity: Identity { principal, host: arrival.peer },
            max_fetch_bytes: usize::MAX,
            is_abandoned: false,
        };
        let (mut link, mut session) = (Link::new(server, stream), None);
        if listener.protocol.is_sasl() {
            let session = session.insert(login::first(&mut link, &context, listener).await?);
            context.identity.principal = Principal::user(&session.user);
        }
        Ok(Self {
            context,
            listener,
            link,
            ticket: session.is_none().then_some(ticket),
            session,
            throttle: Throttle::default(),
            pending: VecDeque::new(),
            pending_partitions: 0,
            stranded_since: None,
            window: ReplicationWindow::new(Instant::now()),
        })
    }

    async fn run(&mut self) -> Result<()> {
        let outcome = self.read_requests().await;
        // Requests that came before a bad one, or before the client stopped sending, still get their answers.
        if !outcome.as_ref().is_err_and(|error| error.is::<std::io::Error>()) {
            self.answer_all_pending().await?;
        }
        outcome
    }

    async fn read_requests(&mut self) -> Result<()> {
        let max_idle = Duration::from_millis(self.context.broker.node.config().connection_idle_ms);
        let period = IDLE_CHECK.min(max_idle).min(self.link.stall_timeout);
        let mut review = std::pin::pin!(sleep(period));
        // `None` if something has arrived since the last review.
        let mut silent_since = None;
        loop {
            match self.link.frames.next()? {
                Next::Frame(frame) => self.handle(frame).await?,
                Next::NeedsMemory => {
                    self.answer_all_pending().await?;
                    Box::pin(self.link.frames.grow()).await?;
                    review.as_mut().reset(Instant::now() + PACE_CHECK);
                }
                Next::Incomplete => {
                    self.answer_ready_pending().await?;
                    let Link { frames, stream, stall_timeout, .. } = &mut self.link;
                    tokio::select! {
                        biased;
                        () = oldest_is_settled(&mut self.pending) => {}
                        is_open = frames.fill(stream) => match is_open? {
                            true => silent_since = None,
                            false => return Ok(()),
                        },
                        () = &mut review => {
                            let now = Instant::now();
                            let silence = now - *silent_since.get_or_insert(now);
                            if silence >= max_idle {
                                return Ok(());
                            }
                            ensure!(
                                frames.is_empty() || silence < *stall_timeout,
                                "its request stalled for longer than connections.max.stall.ms"
                            );
                            frames.review()?;
                            review.as_mut().reset(now + if frames.holds_shared_memory() { PACE_CHECK } else { period });
                        }
                    }
                }
            }
        }
    }

    async fn handle(&mut self, mut frame: Bytes) -> Result<()> {
        let size = PREFIX_LEN + frame.len();
        let header = match decode_header(&mut frame) {
            Err(WireError::UnsupportedVersion { api_key: ApiKey::ApiVersions, correlation_id, .. }) => {
                self.answer_all_pending().await?;
                api::refuse_api_versions(correlation_id, &mut self.link.output)?;
                return self.finish(Duration::ZERO).await;
            }
            header => header?,
        };
        self.link.server.count(header.api_key);
        self.ticket = None;
        self.check_session(header.api_key)?;
        if header.api_key == ApiKey::Produce {
            return self.produce(header, frame, size).await;
        }
        self.answer_all_pending().await?;
        // Boxed, so that a connection which only produces does not carry the other handlers' state.
        let seeks_a_node = matches!(header.api_key, ApiKey::Metadata | ApiKey::FindCoordinator);
        let pause = Box::pin(self.answer(header, frame, size)).await?;
        self.finish(pause).await?;
        if seeks_a_node {
            self.check_not_stranded()?;
        }
        Ok(())
    }

    /// Clients keep asking whichever node they are connected to, and a fenced one cannot say who has taken over.
    fn check_not_stranded(&mut self) -> std::io::Result<()> {
        if !self.context.broker.replicas.is_fenced() {
            self.stranded_since = None;
        } else if self.stranded_since.get_or_insert_with(Instant::now).elapsed() >= MAX_STRANDED {
            return Err(std::io::Error::other("this node is cut off"));
        }
        Ok(())
    }

    fn check_session(&mut self, api: ApiKey) -> Result<()> {
        let access = &self.context.broker.access;
        let has_changed = self.throttle.notice_changes(access);
        let Some(Session { user, expiry, .. }) = &self.session else { return Ok(()) };
        ensure!(!has_changed || access.has_user(user), "its user {user} has been deleted");
        ensure!(
            api == ApiKey::SaslHandshake || expiry.is_none_or(|expiry| Instant::now() < expiry),
            "it did not log in again within connections.max.reauth.ms"
        );
        Ok(())
    }

    fn account(&mut self, kind: QuotaKind, header: &Header) -> Option<Arc<Account>> {
        let server = self.link.server;
        self.throttle.account(kind, (&server.broker.access, &server.accounts), &self.context.identity, header)
    }

    async fn produce(&mut self, header: Header, body: Bytes, size: usize) -> Result<()> {
        let pause = self.account(QuotaKind::Produce, &header).map_or(Duration::ZERO, |account| account.charge(size));
        if let Some(mut pending) = api::produce(&self.context, header, body).await? {
            pending.set_throttle(pause.as_millis() as i32);
            self.pending_partitions += pending.weight();
            self.window.add(pending.replicating_bytes());
            self.pending.push_back(pending);
        }
        self.link.frames.relax();
        if !pause.is_zero() {
            return Box::pin(self.mute(pause)).await;
        }
        if self.pending_partitions >= MAX_PENDING_PARTITIONS {
            self.answer_all_pending().await?;
        }
        while self.window.is_full() {
            self.answer_oldest_pending().await?;
        }
        Ok(())
    }

    /// Puts the answer into the output, and returns how long the client must hold off.
    async fn answer(&mut self, header: Header, mut body: Bytes, size: usize) -> Result<Duration> {
        if matches!(header.api_key, ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) {
            return Box::pin(self.sasl(header, body)).await.map(|()| Duration::ZERO);
        }
        let account = (header.api_key == ApiKey::Fetch).then(|| self.account(QuotaKind::Fetch, &header)).flatten();
        let Link { server, stream, output, .. } = &mut self.link;
        match account.as_ref().map_or(Some(usize::MAX), |account| account.allowance()) {
            Some(allowance) => {
                self.context.max_fetch_bytes = allowance;
                self.context.is_abandoned = header.api_key == ApiKey::OffsetCommit && stream.is_closed_by_peer();
                let cut_short = should_end_wait(stream.socket(), &server.request_memory, size);
                api::answer(&self.context, &header, body, cut_short, output).await?;
            }
            None => api::fetch_nothing(&self.context, &header, decode_request(&mut body, header.version)?, output)?,
        }
        let Some(account) = account else { return Ok(Duration::ZERO) };
        let pause = account.charge(output.len());
        fetch::set_throttle(&mut output.bytes, header.version, pause.as_millis() as i32);
        Ok(pause)
    }

    async fn sasl(&mut self, header: Header, body: Bytes) -> Result<()> {
        match &self.session {
            Some(session) if session.expiry.is_some() && header.api_key == ApiKey::SaslHandshake => {
                let server = self.link.server;
                let login = login::again(&mut self.link, &self.context, self.listener, (header, body), session);
                self.session = Some(within_setup_time(server, login).await?);
                Ok(())
            }
            _ => login::refuse_out_of_turn(&header, body, &mut self.link.output),
        }
    }

    async fn finish(&mut self, pause: Duration) -> Result<()> {
        self.link.frames.relax();
        self.link.send().await?;
        if pause.is_zero() { Ok(()) } else { Box::pin(self.mute(pause)).await }
    }

    /// Takes no request for `pause`. It ends early if the client leaves, or if the quotas change.
    async fn mute(&mut self, pause: Duration) -> Result<()> {
        let (server, end) = (self.link.server, Instant::now() + pause);
        server.accounts.throttled_ms.fetch_add(pause.as_millis() as u64, Relaxed);
        let before = server.broker.access.state();
        self.answer_all_pending().await?;
        let Link { frames, stream, .. } = &mut self.link;
        while Instant::now() < end {
            let now = server.broker.access.state();
            if !Arc::ptr_eq(&before, &now) && before.quotas != now.quotas {
                break;
            }
            tokio::select! {
                () = sleep_until(end.min(Instant::now() + QUOTA_CHECK)) => {}
                is_open = frames.fill(stream), if frames.is_empty() => if !is_open? {
                    break;
                },
            }
        }
        Ok(())
    }

    async fn answer_ready_pending(&mut self) -> Result<()> {
        while let Some(oldest) = self.pending.pop_front_if(|oldest| oldest.settle().now_or_never().is_some()) {
            self.pending_partitions -= oldest.weight();
            self.window.settle(oldest.replicating_bytes());
            oldest.encode(&mut self.link.output)?;
        }
        if !self.link.output.bytes.is_empty() {
            self.link.send().await?;
        }
        Ok(())
    }

    async fn answer_all_pending(&mut self) -> Result<()> {
        while !self.pending.is_empty() {
            self.answer_oldest_pending().await?;
        }
        Ok(())
    }

    async fn answer_oldest_pending(&mut self) -> Result<()> {
        oldest_is_settled(&mut self.pending).await;
        self.answer_ready_pending().await
    }
}

/// Completes once the client has closed its side, or others need the memory that its request of `size` bytes holds.
/// It reads nothing, so while requests are waiting it has to poll.
async fn should_end_wait(socket: &TcpStream, memory: &RequestMemory, size: usize) {
    let hung_up = async {
        while socket.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
            sleep(HANG_UP_CHECK).await;
        }
    };
    let is_in_the_way = async {
        sleep(PACE_CHECK).await;
        while !memory.is_awaited(size > PIECE_BYTES) {
            sleep(PACE_CHECK).await;
        }
    };
    tokio::select! {
        () = hung_up => {}
        () = is_in_the_way, if size > FREE_BYTES => {}
    }
}

/// Never completes while nothing is pending.
async fn oldest_is_settled(pending: &mut VecDeque<PendingProduce>) {
    match pending.front_mut() {
        Some(oldest) => oldest.settle().await,
        None => std::future::pending().await,
    }
}
