//! A stream whose work ends in numbered batches, each of which writes its number to a `Board`.

use super::board::{Board, Line, Mark, RING_JOBS, Status};
use super::gpu::Gpu;
use super::runtime::{Result, Stream};
use memoffset::offset_of;
use std::sync::atomic::Ordering::Release;

pub struct Batches {
    pub stream: Stream,
    board: &'static Board,
    /// Which of the board's counts is this stream's.
    index: usize,
    /// The number of the batch that `end` will end.
    current: u64,
    has_work: bool,
}

impl Batches {
    /// `last` is above the numbers of all earlier batches on this board.
    pub fn new(stream: Stream, board: &'static Board, index: usize, last: u64) -> Batches {
        board.batches_done[index].0.store(last, Release);
        Batches { stream, board, index, current: last + 1, has_work: false }
    }

    fn mark(&self, batch: u64) -> Mark {
        Mark { word: (RING_JOBS + self.index) as u64, value: batch }
    }

    pub fn is_idle(&self) -> bool {
        self.board.status(self.mark(self.current - 1)) != Status::Pending
    }

    pub fn add(&mut self, gpu: &Gpu, work: impl FnOnce(Stream) -> Result<()>) -> Result<Mark> {
        let _entered = gpu.enter()?;
        work(self.stream)?;
        self.has_work = true;
        Ok(self.mark(self.current))
    }

    fn word_at(&self, board_address: usize) -> usize {
        board_address + offset_of!(Board, batches_done) + self.index * size_of::<Line>()
    }

    /// Ends a batch with no work of its own.
    pub fn signal(&mut self, gpu: &Gpu, board_address: usize) -> Result<Mark> {
        let _entered = gpu.enter()?;
        gpu.runtime.write_after(self.stream, self.word_at(board_address), self.current)?;
        self.current += 1;
        Ok(self.mark(self.current - 1))
    }

    /// After a failure, so that no stream waits for a batch for ever.
    pub fn release_waiters(&self) {
        self.board.batches_done[self.index].0.store(self.current - 1, Release);
    }

    /// Waits for the work if the GPU cannot write to the board, whose address it knows as `board_address`.
    #[inline]
    pub fn end(&mut self, gpu: &Gpu, board_address: Option<usize>) -> Result<()> {
        if !std::mem::take(&mut self.has_work) {
            return Ok(());
        }
        let batch = self.current;
        self.current += 1;
        let _entered = gpu.enter()?;
        let word = board_address.map(|board| self.word_at(board));
        if word.is_none_or(|word| gpu.runtime.write_after(self.stream, word, batch).is_err()) {
            gpu.runtime.synchronize(self.stream)?;
            self.board.batches_done[self.index].0.store(batch, Release);
        }
        Ok(())
    }
}
