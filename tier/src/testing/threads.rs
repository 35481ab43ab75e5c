//! Simulated threads: coroutines on the calling thread, which a seed schedules.
//!
//! Each poll of a [`preemptible`] task runs on a stack of its own. Code deep inside it, such as a simulated disk call,
//! can [`sleep`] there as a thread would in the kernel: it keeps its locks, and the other tasks run meanwhile. So every
//! lock that is held across a disk call must be a [`DiskLock`](crate::DiskLock), whose waiters sleep too.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

const STACK_BYTES: usize = 8 << 20;
const MAX_LOCK_PAUSE: Duration = Duration::from_millis(200);

type Thread = Coroutine<(), Duration, ()>;

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    /// That of the coroutine which is running.
    static YIELDER: Cell<Option<NonNull<Yielder<(), Duration>>>> = const { Cell::new(None) };
    /// Coroutines cannot leave their thread, so tasks know them by their index here.
    static SLEEPING: RefCell<Vec<Option<(Id, Thread)>>> = const { RefCell::new(Vec::new()) };
    static DYING: RefCell<Vec<Thread>> = const { RefCell::new(Vec::new()) };
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// From now on this thread runs its blocking work itself. The delays come from `fastrand`, and need a paused clock.
pub fn turn_on() {
    IS_ON.set(true);
}

pub fn is_on() -> bool {
    IS_ON.get()
}

/// Blocking work, which starts and reports after seeded delays.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    dawdle().await;
    let (outcome, _) = on_own_stack(work).await;
    dawdle().await;
    outcome
}

/// A whole task. Call [`kill`] before its runtime is dropped.
pub async fn preemptible<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let mut task = Box::pin(task);
    loop {
        let waker = std::future::poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let poll_once = move || (task.as_mut().poll(&mut Context::from_waker(&waker)), task);
        let ((poll, same_task), has_slept) = on_own_stack(poll_once).await;
        task = same_task;
        match poll {
            Poll::Ready(outcome) => return outcome,
            // The sleep may have used up the task's own wake-up.
            Poll::Pending if has_slept => {}
            Poll::Pending => {
                let mut polls = [Poll::Pending, Poll::Ready(())].into_iter();
                std::future::poll_fn(|_| polls.next().unwrap_or(Poll::Ready(()))).await;
            }
        }
    }
}

/// Lets other tasks run for `duration`, or once each if that is zero. Returns false at once outside a simulated thread.
#[allow(unsafe_code)]
pub fn sleep(duration: Duration) -> bool {
    let Some(yielder) = YIELDER.get().filter(|_| !std::thread::panicking()) else { return false };
    // SAFETY: it is set only while its coroutine runs, on whose stack the yielder lives.
    unsafe { yielder.as_ref() }.suspend(duration);
    YIELDER.set(Some(yielder));
    true
}

/// Unwinds the runtime's sleeping threads. The runtime must not run again.
pub fn kill(runtime: &Handle) {
    let _context = runtime.enter();
    DYING.set(SLEEPING.with_borrow_mut(|sleeping| {
        let own = sleeping.iter_mut().filter_map(|slot| slot.take_if(|(id, _)| *id == runtime.id()));
        own.map(|(_, thread)| thread).collect()
    }));
    while unwind_one() {}
}

fn unwind_one() -> bool {
    DYING.with_borrow_mut(Vec::pop).is_some()
}

/// Sleeps until `attempt` succeeds.
pub(crate) fn wait_for_lock<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut pause = Duration::ZERO;
    loop {
        if let Some(guard) = attempt() {
            return guard;
        }
        // A destructor of a dying thread may need the lock of another.
        assert!(sleep(pause) || unwind_one(), "a task that is not preemptible waits for a sleeping thread's lock");
        pause = (pause + pause / 2 + Duration::from_millis(1)).min(MAX_LOCK_PAUSE);
    }
}

/// Returns the outcome, and whether the work has slept.
async fn on_own_stack<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> (T, bool) {
    // A coroutine takes only a small closure.
    let (outcome, work) = (Arc::new(Mutex::new(None)), Box::new(work));
    let (shared, mut has_slept) = (outcome.clone(), false);
    let stack = || SPARE_STACKS.with_borrow_mut(Vec::pop).or_else(|| DefaultStack::new(STACK_BYTES).ok());
    let mut asleep = resume(Coroutine::with_stack(stack().expect("a stack"), move |yielder, ()| {
        YIELDER.set(Some(yielder.into()));
        let value = work();
        *shared.lock() = Some(value);
    }));
    while let Some((index, duration)) = asleep {
        if duration.is_zero() {
            tokio::task::yield_now().await
        } else {
            tokio::time::sleep(duration).await
        }
        let (_, thread) = SLEEPING.with_borrow_mut(|sleeping| sleeping[index].take()).expect("a live runtime");
        (asleep, has_slept) = (resume(thread), true);
    }
    (outcome.lock().take().expect("an outcome"), has_slept)
}

/// Runs the thread until it ends, or sleeps at that index for that long.
fn resume(mut thread: Thread) -> Option<(usize, Duration)> {
    let _outer = OuterYielder(YIELDER.get());
    let CoroutineResult::Yield(duration) = thread.resume(()) else {
        SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(thread.into_stack()));
        return None;
    };
    SLEEPING.with_borrow_mut(|sleeping| {
        let index = sleeping.iter().position(Option::is_none).unwrap_or(sleeping.len());
        sleeping.resize_with(sleeping.len().max(index + 1), || None);
        sleeping[index] = Some((Handle::current().id(), thread));
        Some((index, duration))
    })
}

/// Puts [`YIELDER`] back, also after a panic.
struct OuterYielder(Option<NonNull<Yielder<(), Duration>>>);

impl Drop for OuterYielder {
    fn drop(&mut self) {
        YIELDER.set(self.0);
    }
}

async fn dawdle() {
    match fastrand::u8(..32) {
        0..16 => {}
        16..24 => tokio::task::yield_now().await,
        24..31 => tokio::time::sleep(Duration::from_millis(fastrand::u64(1..8))).await,
        _ => tokio::time::sleep(Duration::from_millis(fastrand::u64(8..300))).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DiskLock, spawn_blocking};

    #[tokio::test(start_paused = true)]
    async fn a_sleeping_thread_keeps_its_lock_while_other_tasks_run() {
        turn_on();
        let (order, began) = (Arc::new(DiskLock::new(Vec::new())), tokio::time::Instant::now());
        let shared = order.clone();
        let holder = spawn_blocking(move || {
            let mut order = shared.lock();
            assert!(sleep(Duration::from_secs(60)));
            order.push("holder");
        });
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(order.try_lock().is_none() && !sleep(Duration::ZERO));
        let shared = order.clone();
        preemptible(async move { shared.lock().push("waiter") }).await;
        holder.await.unwrap();
        assert_eq!(*order.lock(), ["holder", "waiter"]);
        assert!(began.elapsed() >= Duration::from_secs(60));
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_that_is_woken_while_it_sleeps_goes_on() {
        let (sender, mut receiver) = tokio::sync::oneshot::channel();
        let task = tokio::spawn(preemptible(std::future::poll_fn(move |context| {
            let poll = std::pin::Pin::new(&mut receiver).poll(context);
            sleep(Duration::from_secs(2));
            poll
        })));
        tokio::time::sleep(Duration::from_secs(1)).await;
        sender.send(7).unwrap();
        assert_eq!(tokio::time::timeout(Duration::from_secs(9), task).await.unwrap().unwrap(), Ok(7));
    }
}
