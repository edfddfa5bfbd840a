//! Memory for one piece of a reduction.

use crate::datatype::Elements;
use crate::engine::{Block, Engine};
use crate::ompi::coll::{MPI_ERR_NO_MEM, Outcome};

const ALIGNMENT: usize = size_of::<u128>();

pub struct Scratch {
    block: Block,
    /// As MPI would be given it, which need not be where the data starts.
    pub address: usize,
}

impl Scratch {
    /// Room for such elements: in the block that `take` gives for so many bytes, or else in pageable memory.
    fn new(like: Elements, take: impl FnOnce(usize) -> Option<Block>) -> Outcome<Scratch> {
        let span = Elements { address: 0, ..like }.span();
        let lowest = span.start - span.start % ALIGNMENT;
        let bytes = span.end.wrapping_sub(lowest);
        let block = take(bytes).map_or_else(|| Block::pageable(bytes), Ok).map_err(|_| MPI_ERR_NO_MEM)?;
        Ok(Scratch { address: block.address().wrapping_sub(lowest), block })
    }

    /// `engine` is one that will copy to and from it at once. Only where nothing can be pinned in place is that worth
    /// pinned memory, since copies with any other are several times slower there.
    pub fn on_host(like: Elements, engine: Option<&'static Engine>) -> Outcome<Scratch> {
        Scratch::new(like, |bytes| engine.filter(|engine| !engine.pins_in_place())?.pinned(bytes))
    }

    pub fn pinned(like: Elements, engine: Option<&'static Engine>) -> Outcome<Scratch> {
        Scratch::new(like, |bytes| engine?.pinned(bytes))
    }

    /// Of pinned memory for a predefined type.
    pub fn for_kernels(&self) -> Option<usize> {
        self.block.memory.for_kernels
    }

    /// In the memory that the elements are in, if it has room.
    pub fn beside(like: Elements) -> Outcome<Scratch> {
        Scratch::new(like, |bytes| like.engine()?.scratch(bytes))
    }
}
