//! Memory for one piece of a reduction.

use crate::datatype::Elements;
use crate::device::Gpu;
use crate::ompi::coll::{MPI_ERR_NO_MEM, Outcome};
use crate::ompi::datatype::Handle;
use crate::settings;
use crate::transport::DeviceAddress;
use parking_lot::Mutex;

/// A non-blocking reduction needs scratch in case it is staged, and must not pay the allocator's system calls for that.
static SPARE: Mutex<Vec<Vec<u128>>> = Mutex::new(Vec::new());
const MOST_SPARE: usize = 2;
const WORD: usize = size_of::<u128>();

/// As many as threads have needed at once.
static SPARE_PINNED: Mutex<Vec<(&'static Gpu, usize)>> = Mutex::new(Vec::new());

fn usual_bytes() -> usize {
    2 * (settings::REDUCE_PIECE.bytes() + WORD)
}

/// Only a runtime that cannot pin memory in place has any. Its copies with other memory are several times slower.
fn take_pinned(gpu: &'static Gpu) -> Option<(&'static Gpu, usize)> {
    let spare = SPARE_PINNED.lock().extract_if(.., |(owner, _)| std::ptr::eq(*owner, gpu)).next();
    spare.or_else(|| Some((gpu, gpu.allocate_pinned(usual_bytes()).ok()?)))
}

/// Two buffers, which take memory only once they are used, unless they are pinned.
pub struct Scratch {
    memory: Vec<u128>,
    pinned: Option<(&'static Gpu, usize)>,
    pub input: usize,
    pub output: usize,
}

impl Scratch {
    /// `gpu` is one that will copy to and from it at once.
    ///
    /// # Safety
    /// The datatype is live.
    pub unsafe fn new(datatype: Handle, count: usize, gpu: Option<&'static Gpu>) -> Outcome<Scratch> {
        // SAFETY: the caller's promise.
        let (first, to_last) = unsafe { (datatype.true_bounds(), datatype.extent() * (count as isize - 1)) };
        let lowest = (first.start + to_last.min(0)) & -(WORD as isize);
        let words = ((first.end + to_last.max(0) - lowest) as usize).div_ceil(WORD);
        let suits = |gpu: &&Gpu| !gpu.runtime.shares_memory() && 2 * words * WORD <= usual_bytes();
        let (pinned, mut memory) = (gpu.filter(suits).and_then(take_pinned), Vec::new());
        if pinned.is_none() {
            memory = SPARE.lock().pop().filter(|spare| spare.capacity() >= 2 * words).unwrap_or_default();
            memory.try_reserve_exact(2 * words).map_err(|_| MPI_ERR_NO_MEM)?;
        }
        let input = pinned.map_or(memory.as_mut_ptr() as usize, |(_, address)| address).wrapping_sub(lowest as usize);
        Ok(Scratch { memory, pinned, input, output: input.wrapping_add(words * WORD) })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(pinned) = self.pinned {
            return SPARE_PINNED.lock().push(pinned);
        }
        let mut spare = SPARE.lock();
        if spare.len() < MOST_SPARE && self.memory.capacity() * WORD <= usual_bytes() {
            spare.push(std::mem::take(&mut self.memory));
        }
    }
}

/// As many as threads have needed at once. They are kept, since peers have mapped them.
static SPARE_ON_DEVICE: Mutex<Vec<(&'static Gpu, usize)>> = Mutex::new(Vec::new());

/// Room for a node's result, where its inputs are.
pub enum Partial {
    Host(Scratch),
    Device(&'static Gpu, usize),
}

impl Partial {
    /// `input` is of a predefined type, and one element or no longer than a piece.
    pub fn beside(input: Elements) -> Outcome<Partial> {
        let on_device = || {
            let gpu = DeviceAddress::locate(input.address)?.ok()?.gpu;
            let spare = SPARE_ON_DEVICE.lock().extract_if(.., |(owner, _)| std::ptr::eq(*owner, gpu)).next();
            let allocate = || gpu.allocate(settings::REDUCE_PIECE.bytes().max(WORD)).ok();
            Some(Partial::Device(gpu, spare.map(|(_, address)| address).or_else(allocate)?))
        };
        // SAFETY: the datatype of any elements is live.
        on_device().map_or_else(|| unsafe { Scratch::new(input.datatype, input.count, None) }.map(Partial::Host), Ok)
    }

    pub fn address(&self) -> usize {
        match self {
            Partial::Host(scratch) => scratch.input,
            Partial::Device(_, address) => *address,
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if let Partial::Device(gpu, address) = *self {
            SPARE_ON_DEVICE.lock().push((gpu, address));
        }
    }
}
