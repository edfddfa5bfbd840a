//! Host memory for one piece of a staged reduction.

use crate::ompi::coll::{MPI_ERR_NO_MEM, Outcome};
use crate::ompi::datatype::Handle;
use crate::settings;
use parking_lot::Mutex;

/// A non-blocking reduction needs scratch in case it is staged, and must not pay the allocator's system calls for that.
static SPARE: Mutex<Vec<Vec<u128>>> = Mutex::new(Vec::new());
const MOST_SPARE: usize = 2;
const WORD: usize = size_of::<u128>();

/// Two buffers, which take memory only once they are used.
pub struct Scratch {
    memory: Vec<u128>,
    pub input: usize,
    pub output: usize,
}

impl Scratch {
    /// # Safety
    /// The datatype is live.
    pub unsafe fn new(datatype: Handle, count: usize) -> Outcome<Scratch> {
        // SAFETY: the caller's promise.
        let (first, to_last) = unsafe { (datatype.true_bounds(), datatype.extent() * (count as isize - 1)) };
        let lowest = (first.start + to_last.min(0)) & -(WORD as isize);
        let words = ((first.end + to_last.max(0) - lowest) as usize).div_ceil(WORD);
        let mut memory = SPARE.lock().pop().filter(|spare| spare.capacity() >= 2 * words).unwrap_or_default();
        memory.try_reserve_exact(2 * words).map_err(|_| MPI_ERR_NO_MEM)?;
        let input = (memory.as_mut_ptr() as usize).wrapping_sub(lowest as usize);
        Ok(Scratch { memory, input, output: input.wrapping_add(words * WORD) })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut spare = SPARE.lock();
        if spare.len() < MOST_SPARE && self.memory.capacity() * WORD <= 2 * (settings::REDUCE_PIECE.bytes() + WORD) {
            spare.push(std::mem::take(&mut self.memory));
        }
    }
}
