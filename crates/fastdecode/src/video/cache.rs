//! What the process keeps between calls: indexes of files, and idle decoders with their position.

use std::path::{Path, PathBuf};
use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashlink::LinkedHashMap;
use once_cell::race::OnceBox;

use super::cursor::Cursor;
use super::index::Index;
use super::picture::Renderer;
use super::source::Fingerprint;
use crate::error::Result;

const MAX_INDEX_BYTES: usize = 64 << 20;
const MAX_IDLE_DECODERS: usize = 8;
/// The frame sizes of the idle decoders add up to no more than this, unless there is only one.
const MAX_IDLE_PIXELS: usize = 4 * 1920 * 1080;

/// All that one call needs to turn samples into RGB.
pub struct ClipDecoder {
    pub cursor: Cursor,
    pub renderer: Renderer,
}

/// Both collections run from the least to the most recently used.
#[derive(Default)]
struct Cache {
    indexes: LinkedHashMap<PathBuf, (Fingerprint, Arc<Index>)>,
    index_bytes: usize,
    idle: Vec<ClipDecoder>,
}

/// A fork may copy a lock that is held by a thread which the child does not have. So each process
/// appends a cache of its own to this list, without locking, and never touches its ancestors'.
struct Generation {
    process: u32,
    cache: Mutex<Cache>,
    child: OnceBox<Generation>,
}

fn cache() -> MutexGuard<'static, Cache> {
    static FIRST: OnceBox<Generation> = OnceBox::new();
    let process = process::id();
    let new = || Box::new(Generation { process, cache: Mutex::default(), child: OnceBox::new() });
    let mut generation = FIRST.get_or_init(new);
    while generation.process != process || generation.child.get().is_some() {
        generation = generation.child.get_or_init(new);
    }
    generation.cache.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn find_index(path: &Path, fingerprint: Fingerprint) -> Option<Arc<Index>> {
    let mut cache = cache();
    let (cached, index) = cache.indexes.to_back(path)?;
    (*cached == fingerprint).then(|| index.clone())
}

pub fn keep_index(path: &Path, fingerprint: Fingerprint, index: Arc<Index>) {
    let weight =
        |path: &Path, index: &Index| 2 * size_of::<Index>() + path.as_os_str().len() + index.heap_bytes();
    let mut cache = cache();
    cache.index_bytes += weight(path, &index);
    if let Some((_, old)) = cache.indexes.insert(path.into(), (fingerprint, index)) {
        cache.index_bytes -= weight(path, &old);
    }
    while cache.index_bytes > MAX_INDEX_BYTES && cache.indexes.len() > 1 {
        if let Some((path, (_, old))) = cache.indexes.pop_front() {
            cache.index_bytes -= weight(&path, &old);
        }
    }
}

/// The idle decoder that is closest before `sample`; else, once the cache is full, the oldest that
/// suits the video, whose buffers are already mapped; else a new one.
pub fn take_decoder(index: &Index, sample: usize, rough: bool) -> Result<ClipDecoder> {
    let mut cache = cache();
    let cursors =
        || cache.idle.iter().map(|decoder| &decoder.cursor).zip(0..).filter(|(it, _)| it.rough == rough);
    let closest =
        cursors().filter_map(|(cursor, place)| Some((cursor.distance(index, sample)?, place))).min();
    let coding = &index.track.coding;
    let is_full = !cache.has_room(coding.width * coding.height);
    let oldest = || cursors().find(|(cursor, _)| is_full && cursor.suits(index)).map(|(_, place)| place);
    if let Some(place) = closest.map(|(_, place)| place).or_else(oldest) {
        return Ok(cache.idle.remove(place));
    }
    drop(cache);
    Ok(ClipDecoder { cursor: Cursor::new(index, rough)?, renderer: Renderer::default() })
}

pub fn keep_decoder(decoder: ClipDecoder) {
    let mut evicted = Vec::new();
    let mut cache = cache();
    while !cache.idle.is_empty() && !cache.has_room(decoder.cursor.pixels()) {
        evicted.push(cache.idle.remove(0));
    }
    cache.idle.push(decoder);
}

impl Cache {
    fn has_room(&self, pixels: usize) -> bool {
        let held: usize = self.idle.iter().map(|decoder| decoder.cursor.pixels()).sum();
        self.idle.len() < MAX_IDLE_DECODERS && held + pixels <= MAX_IDLE_PIXELS
    }
}
