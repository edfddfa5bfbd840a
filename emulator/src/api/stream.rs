//! Streams, and the operations on them that move no data.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::call::{Array, Out, api};
use crate::error::{Error, Result, require};
use crate::handles::Handle;
use crate::memory::Span;
use crate::stream::{NON_BLOCKING, NULL_STREAM, Stream, poll_until, ready_if};

const HIGHEST_PRIORITY: i32 = -1;
const LOWEST_PRIORITY: i32 = 1;

fn create(out: &Out<Handle>, flags: u32, priority: i32) -> Result {
    require(flags <= NON_BLOCKING, Error::INVALID_VALUE)?;
    out.set_with(|| Ok(Stream::new(flags, priority.clamp(HIGHEST_PRIORITY, LOWEST_PRIORITY)).issue_handle()))
}

/// An aligned word of 4 or 8 bytes in memory that the runtime knows.
struct Word {
    span: Span,
    bytes: usize,
}

impl Word {
    fn new(address: usize, bytes: usize) -> Result<Self> {
        require(address.is_multiple_of(bytes), Error::INVALID_VALUE)?;
        Ok(Self { span: Span::known(address, bytes)?, bytes })
    }

    fn load(&self) -> u64 {
        // SAFETY: the word is aligned, and its span keeps it mapped.
        unsafe {
            match self.bytes {
                4 => AtomicU32::from_ptr(self.span.pointer().cast()).load(SeqCst).into(),
                _ => AtomicU64::from_ptr(self.span.pointer().cast()).load(SeqCst),
            }
        }
    }

    fn store(&self, value: u64) {
        // SAFETY: the word is aligned, and its span keeps it mapped.
        unsafe {
            match self.bytes {
                4 => AtomicU32::from_ptr(self.span.pointer().cast()).store(value as u32, SeqCst),
                _ => AtomicU64::from_ptr(self.span.pointer().cast()).store(value, SeqCst),
            }
        }
    }
}

fn write_value(stream: Handle, word: Word, value: u64) -> Result {
    Stream::get(stream)?.enqueue(move || word.store(value)).map(drop)
}

fn wait_value(stream: Handle, word: Word, value: u64, comparison: u32, mask: u64) -> Result {
    let satisfies: fn(u64, u64, u64) -> bool = match comparison {
        0 => |seen, value, _| seen >= value,
        1 => |seen, value, _| seen == value,
        2 => |seen, value, _| seen & value != 0,
        3 => |seen, value, mask| !(seen | value) & mask != 0,
        _ => return Err(Error::INVALID_VALUE),
    };
    Stream::get(stream)?.enqueue(move || poll_until(|| satisfies(word.load() & mask, value, mask))).map(drop)
}

api! { Runtime:
    fn hipStreamCreate(out: Out<Handle>) {
        create(&out, 0, 0)
    }

    fn hipStreamCreateWithFlags(out: Out<Handle>, flags: u32) {
        create(&out, flags, 0)
    }

    fn hipStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) {
        create(&out, flags, priority)
    }

    /// As on hardware, the stream takes turns with the null stream.
    fn hipExtStreamCreateWithCUMask(out: Out<Handle>, words: u32, mask: Array<u32>) {
        require(!mask.get(words as usize)?.is_empty(), Error::INVALID_VALUE)?;
        create(&out, 0, 0)
    }

    fn hipDeviceGetStreamPriorityRange(lowest: Out<i32>, highest: Out<i32>) {
        lowest.set_if_wanted(LOWEST_PRIORITY);
        highest.set_if_wanted(HIGHEST_PRIORITY);
        Ok(())
    }

    fn hipStreamGetPriority(stream: Handle, out: Out<i32>) {
        out.set(Stream::get(stream)?.priority)
    }

    fn hipStreamGetFlags(stream: Handle, out: Out<u32>) {
        out.set(Stream::get(stream)?.flags())
    }

    fn hipStreamGetDevice(stream: Handle, out: Out<i32>) {
        out.set(Stream::get(stream)?.device().ordinal())
    }

    fn hipStreamDestroy(stream: Handle) {
        require(stream != NULL_STREAM, Error::INVALID_HANDLE)?;
        Stream::destroy(stream)
    }

    fn hipStreamQuery(stream: Handle) {
        ready_if(Stream::get(stream)?.outstanding()?.all(|marker| marker.is_reached()))
    }

    fn hipStreamSynchronize(stream: Handle) {
        Stream::get(stream)?.outstanding()?.for_each(|marker| marker.wait());
        Ok(())
    }

    fn hipStreamWriteValue32(stream: Handle, address: usize, value: u32, _flags: u32) {
        write_value(stream, Word::new(address, 4)?, value.into())
    }

    fn hipStreamWriteValue64(stream: Handle, address: usize, value: u64, _flags: u32) {
        write_value(stream, Word::new(address, 8)?, value)
    }

    fn hipStreamWaitValue32(stream: Handle, address: usize, value: u32, comparison: u32, mask: u32) {
        wait_value(stream, Word::new(address, 4)?, value.into(), comparison, mask.into())
    }

    fn hipStreamWaitValue64(stream: Handle, address: usize, value: u64, comparison: u32, mask: u64) {
        wait_value(stream, Word::new(address, 8)?, value, comparison, mask)
    }

    fn hipLaunchHostFunc(stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        let function = function.ok_or(Error::INVALID_VALUE)?;
        Stream::get(stream)?.enqueue(move || function(data)).map(drop)
    }

    fn hipStreamAddCallback(
        stream: Handle, callback: Option<extern "C" fn(Handle, i32, usize)>, data: usize, flags: u32,
    ) {
        let callback = callback.filter(|_| flags == 0).ok_or(Error::INVALID_VALUE)?;
        Stream::get(stream)?.enqueue(move || callback(stream, 0, data)).map(drop)
    }
}
