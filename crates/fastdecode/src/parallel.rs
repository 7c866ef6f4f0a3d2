//! A parallel map whose threads end with the call, so that a later fork inherits none.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};
use std::{panic, thread};

use crate::error::Result;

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
    let worker = || {
        let (mut state, mut done) = (S::default(), Vec::new());
        loop {
            let Some((place, job)) = queue().next() else {
                return done;
            };
            let result = work(&mut state, job);
            if result.is_err() {
                queue().by_ref().for_each(drop);
            }
            done.push((place, result));
        }
    };
    let mut done = thread::scope(|scope| {
        // Where the system grants no more threads, those that started do all the work.
        let others: Vec<_> =
            (1..threads).map_while(|_| thread::Builder::new().spawn_scoped(scope, worker).ok()).collect();
        let mut done = worker();
        for other in others {
            done.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        done
    });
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
        assert_eq!(failed.unwrap_err().to_string(), "40");
    }
}
