//! A parallel map. Each calling thread keeps helper threads of its own, so no lock is shared that a fork
//! could leave held.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};
use std::{mem, process, thread};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::error::Result;

/// Threads that sleep between calls: a new thread can wait longer for a core than a whole call takes.
struct Helpers {
    process: u32,
    pool: Option<ThreadPool>,
}

thread_local! {
    static HELPERS: Cell<Option<Helpers>> = const { Cell::new(None) };
}

impl Helpers {
    /// At least `count` threads, or none if the system does not grant that many.
    fn take(count: usize) -> Self {
        let process = process::id();
        let suffice = |kept: &Self| {
            kept.process == process
                && kept.pool.as_ref().is_some_and(|pool| pool.current_num_threads() >= count)
        };
        HELPERS.take().filter(suffice).unwrap_or_else(|| {
            let builder = ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "fastdecode".into());
            Self { process, pool: builder.build().ok() }
        })
    }
}

impl Drop for Helpers {
    /// A forked child has no threads to stop, and their locks may be held.
    fn drop(&mut self) {
        if self.process != process::id() {
            mem::forget(self.pool.take());
        }
    }
}

/// Runs `work` on the calling thread and on up to `others` more.
fn run_together(others: usize, work: impl Fn() + Sync) {
    if others == 0 {
        return work();
    }
    let helpers = Helpers::take(others);
    let Some(pool) = &helpers.pool else { return work() };
    pool.in_place_scope(|scope| {
        (0..others).for_each(|_| scope.spawn(|_| work()));
        work();
    });
    HELPERS.set(Some(helpers));
}

/// Applies `work` to each job on up to `threads` threads (by default one per core), the caller's
/// included. Results keep the order of the jobs; the error is that of the first job that fails.
pub fn try_map<J: Send, T: Send>(
    jobs: Vec<J>,
    threads: Option<NonZeroUsize>,
    work: impl Fn(J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    try_map_with(jobs, threads, |(): &mut (), job| work(job))
}

/// Like `try_map`, with a state for each thread that lasts from job to job.
pub fn try_map_with<S: Default, J: Send, T: Send>(
    jobs: Vec<J>,
    threads: Option<NonZeroUsize>,
    work: impl Fn(&mut S, J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let threads =
        threads.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get).min(jobs.len());
    let queue = Mutex::new(jobs.into_iter().enumerate());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let done = Mutex::new(Vec::new());
    run_together(threads.saturating_sub(1), || {
        let (mut state, mut own) = (S::default(), Vec::new());
        loop {
            let Some((place, job)) = queue().next() else { break };
            let result = work(&mut state, job);
            if result.is_err() {
                queue().by_ref().for_each(drop);
            }
            own.push((place, result));
        }
        done.lock().unwrap_or_else(PoisonError::into_inner).append(&mut own);
    });
    let mut done = done.into_inner().unwrap_or_else(PoisonError::into_inner);
    done.sort_unstable_by_key(|&(place, _)| place);
    done.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    #[test]
    fn keeps_order_and_reports_the_first_failure() {
        let threads = NonZeroUsize::new(4);
        let doubled = try_map((0..100).collect(), threads, |n| Ok(2 * n)).unwrap();
        assert_eq!(doubled, (0..200).step_by(2).collect::<Vec<_>>());

        let failed = try_map((0..100).collect(), threads, |n: i32| match n {
            ..40 => Ok(n),
            _ => Err(Error::Decode(n.to_string())),
        });
        assert!(matches!(failed, Err(Error::Decode(message)) if message == "40"));
    }
}
