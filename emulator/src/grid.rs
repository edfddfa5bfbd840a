//! Runs a launch on the calling thread, with a fiber for each of the kernel's threads.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::thread;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};

use crate::device::Device;
use crate::error::fault;
use crate::kernel::{self, Kernel, Pause, kernel_fault};

pub const MAX_THREADS: u32 = 4;
/// As on hardware, further blocks start only when earlier ones end.
const MAX_RESIDENT_BLOCKS: usize = 64;
const STACK_BYTES: usize = 256 << 10;
/// A polling kernel offers its core to the host code that it waits for after this many rounds.
const ROUNDS_PER_OS_YIELD: u64 = 4;

thread_local! {
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
    static LAUNCHES: Cell<u32> = const { Cell::new(0) };
}

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub device: Device,
    pub blocks: u32,
    pub threads: u32,
    pub arguments: Arc<[u8]>,
}

struct Fiber {
    thread: u32,
    pause: Pause,
    coroutine: Coroutine<(), Pause, ()>,
}

struct Block {
    index: u32,
    fibers: Vec<Fiber>,
}

impl Launch {
    pub fn run(&self) {
        LAUNCHES.set(LAUNCHES.get().wrapping_add(1));
        kernel::during_launch(self.kernel.clone(), self.device, self.blocks, self.threads, || self.schedule());
    }

    fn schedule(&self) {
        let mut unstarted = 0..self.blocks;
        let mut resident: Vec<Block> = Vec::new();
        for round in 1_u64.. {
            resident.retain_mut(Block::advance);
            while resident.len() < MAX_RESIDENT_BLOCKS
                && let Some(index) = unstarted.next()
            {
                let mut block = self.start_block(index);
                if block.advance() {
                    resident.push(block);
                }
            }
            if resident.is_empty() {
                return;
            }
            if round.is_multiple_of(ROUNDS_PER_OS_YIELD) {
                thread::yield_now();
            }
        }
    }

    fn start_block(&self, index: u32) -> Block {
        let mut fibers: Vec<_> = (0..self.threads).map(|thread| self.start_fiber(thread)).collect();
        // If thread 0 always ran first, a missing barrier after its work would go unnoticed.
        if (index ^ LAUNCHES.get()) & 1 == 1 {
            fibers.reverse();
        }
        Block { index, fibers }
    }

    fn start_fiber(&self, thread: u32) -> Fiber {
        let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
        let stack = stack.unwrap_or_else(|error| fault(format_args!("no stack for a kernel's thread: {error}")));
        let (entry, arguments) = (self.kernel.entry, self.arguments.clone());
        let coroutine = Coroutine::with_stack(stack, move |yielder, ()| kernel::run_fiber(yielder, entry, &arguments));
        Fiber { thread, pause: Pause::Yield, coroutine }
    }
}

impl Block {
    /// Runs until a thread yields, and returns whether the block has more to do.
    fn advance(&mut self) -> bool {
        loop {
            for ended in self.fibers.extract_if(.., |fiber| fiber.pause == Pause::Yield && !fiber.resume(self.index)) {
                SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(ended.coroutine.into_stack()));
            }
            let Some(first) = self.fibers.first().map(|fiber| fiber.pause) else {
                kernel::end_block(self.index);
                return false;
            };
            if self.fibers.iter().any(|fiber| fiber.pause == Pause::Yield) {
                return true;
            }
            if self.fibers.iter().any(|fiber| fiber.pause != first) {
                kernel_fault("the threads of the block wait at different barriers");
            }
            self.fibers.iter_mut().for_each(|fiber| fiber.pause = Pause::Yield);
        }
    }
}

impl Fiber {
    /// Returns whether the thread has more to do.
    fn resume(&mut self, block: u32) -> bool {
        kernel::switch_to(block, self.thread);
        let CoroutineResult::Yield(pause) = self.coroutine.resume(()) else { return false };
        self.pause = pause;
        true
    }
}
