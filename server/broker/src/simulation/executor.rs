//! Each process, and the clients, have a tokio runtime of their own with a paused clock. It stands still unless it is
//! driven, which is a pause, and its tasks end when it is dropped, which is a kill.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_hot::Clock;
use tierlog_tier::testing::threads;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Notify;
use tokio::time::Instant;

/// The true time. The executors take turns at each short step of it; within a turn, it is the running one's.
#[derive(Debug)]
pub struct TrueClock {
    step_ms: Mutex<i64>,
    running: Mutex<Option<Origin>>,
}

/// One moment, as the true time and by a runtime's clock.
type Origin = (i64, Instant);

impl TrueClock {
    pub fn new(now_ms: i64) -> Self {
        Self { step_ms: now_ms.into(), running: Mutex::default() }
    }

    /// Call it between turns. An executor that has not been driven this far jumps there at its next turn.
    pub fn set(&self, now_ms: i64) {
        *self.step_ms.lock() = now_ms;
    }

    pub async fn sleep_until(&self, at_ms: i64) {
        if let Ok(ms @ 1..) = u64::try_from(at_ms - self.now_ms()) {
            tokio::time::sleep(Duration::from_millis(ms)).await;
        }
    }
}

impl Clock for TrueClock {
    fn now_ms(&self) -> i64 {
        match *self.running.lock() {
            Some((ms, since)) => ms + since.elapsed().as_millis() as i64,
            None => *self.step_ms.lock(),
        }
    }

    fn steady_ms(&self) -> i64 {
        self.now_ms()
    }
}

/// The way to an executor from outside it.
pub struct Mailbox {
    pub handle: Handle,
    has_mail: AtomicBool,
}

impl Mailbox {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.handle.spawn(threads::preemptible(task));
        self.wake();
    }

    /// Asks for another turn within this step, since a task has been woken.
    pub fn wake(&self) {
        self.has_mail.store(true, SeqCst);
    }
}

pub struct Executor {
    pub mailbox: Arc<Mailbox>,
    /// It gets no turn before this true time.
    pub paused_until_ms: i64,
    clock: Arc<TrueClock>,
    origin: Origin,
    idle: Arc<Notify>,
    runtime: Runtime,
}

impl Executor {
    pub fn new(clock: &Arc<TrueClock>) -> Self {
        let idle = Arc::new(Notify::new());
        let (parking, mut builder) = (idle.clone(), Builder::new_current_thread());
        builder.enable_time().start_paused(true).on_thread_park(move || parking.notify_waiters());
        let runtime = builder.build().expect("a runtime");
        let origin = (clock.now_ms(), runtime.block_on(async { Instant::now() }));
        let mailbox = Arc::new(Mailbox { handle: runtime.handle().clone(), has_mail: AtomicBool::new(false) });
        Self { mailbox, paused_until_ms: 0, clock: clock.clone(), origin, idle, runtime }
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until_ms > self.clock.now_ms()
    }

    pub fn has_mail(&self) -> bool {
        self.mailbox.has_mail.load(SeqCst)
    }

    /// Runs the tasks until none has anything to do before `end_ms`, or until `death`.
    pub fn take_turn(&self, end_ms: i64, death: impl Future<Output = ()>) {
        let (clock, begin_ms) = (&self.clock, self.clock.now_ms());
        self.mailbox.has_mail.store(false, SeqCst);
        *clock.running.lock() = Some(self.origin);
        let turn = async {
            if let Ok(missed_ms @ 1..) = u64::try_from(begin_ms - clock.now_ms()) {
                tokio::time::advance(Duration::from_millis(missed_ms)).await;
            }
            clock.sleep_until(end_ms).await;
            self.idle.notified().await;
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = death => {}
                () = turn => {}
            }
        });
        *clock.running.lock() = None;
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        threads::kill(self.runtime.handle());
    }
}
