//! The host's side of the reduction kernel (kernels/reduce.cu), whose codes the enums here follow.

use super::signal::Signal;
use super::{Block, Completion, Engine, Kernel, StreamKind};
use crate::device::{Grid, Result, Stream};
use std::ops::Range;

/// The most inputs, and the most outputs, of one launch.
pub const MOST_OPERANDS: usize = 64;
/// Each takes three places among the outputs.
pub const MOST_SEGMENTS: usize = MOST_OPERANDS / 3;
const THREADS: u32 = 256;
const BYTES_PER_THREAD: usize = 16;
/// Several times what fits at once, so that no multiprocessor idles at the end.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
/// Each block of a launch that signals pays for a fence. So there are few, which is too slow past so many bytes in all.
const SIGNALLING_BLOCKS_PER_MULTIPROCESSOR: u32 = 4;
const MOST_SIGNALLING_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Operator {
    Sum,
    Product,
    Maximum,
    Minimum,
    And,
    Or,
    Xor,
    BitAnd,
    BitOr,
    BitXor,
    MaxLocation,
    MinLocation,
    /// The later operand.
    Replace,
}

/// A number, or a value and its location laid out as a C struct.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
#[repr(u32)]
pub enum Element {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
    ComplexF32,
    ComplexF64,
    I16I32,
    I32I32,
    I64I32,
    I64I64,
    F32I32,
    F64I32,
    F32F32,
    F64F64,
    /// These two are combined as `F32`, and rounded once.
    F16,
    BF16,
}

impl Element {
    /// The distance from one element to the next.
    pub fn extent(self) -> usize {
        use Element::*;
        match self {
            I8 | U8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 | I16I32 | I32I32 | F32I32 | F32F32 => 8,
            ComplexF64 | I64I32 | I64I64 | F64I32 | F64F64 => 16,
        }
    }

    pub fn is_short_float(self) -> bool {
        self >= Element::F16
    }

    /// The bytes that `count` elements reach over. The padding that ends the last need not exist.
    pub fn span(self, count: usize) -> usize {
        (count * self.extent()).saturating_sub(self.data_mask().leading_zeros() as usize)
    }

    /// Which of 16 bytes hold data. Padding is neither read nor written.
    fn data_mask(self) -> u16 {
        match self {
            Element::I16I32 => 0xf3f3,
            Element::I64I32 | Element::F64I32 => 0x0fff,
            _ => 0xffff,
        }
    }
}

/// An operator and a type that it applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    operator: Operator,
    element: Element,
}

impl Reduction {
    pub fn new(operator: Operator, element: Element) -> Option<Reduction> {
        use Operator::*;
        let applies = match operator {
            _ if element.is_short_float() => matches!(operator, Sum | Product | Maximum | Minimum | Replace),
            Sum | Product => element <= Element::ComplexF64,
            Maximum | Minimum => element <= Element::F64,
            And | Or | Xor | BitAnd | BitOr | BitXor => element <= Element::U64,
            MaxLocation | MinLocation => element >= Element::I16I32,
            Replace => true,
        };
        applies.then_some(Reduction { operator, element })
    }

    pub fn operator(self) -> Operator {
        self.operator
    }

    pub fn element(self) -> Element {
        self.element
    }
}

/// What goes to the output with index `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Scan {
    /// The result of all inputs.
    None,
    /// The result of the inputs up to `k`.
    Inclusive,
    /// The result of the inputs before `k`. The first output must be absent.
    Exclusive,
}

/// The arguments of one launch.
#[derive(Clone)]
#[repr(C)]
pub struct ReduceArgs {
    bytes: usize,
    operator: Operator,
    element: Element,
    scan: Scan,
    data_mask: u32,
    alignment: u32,
    input_count: u32,
    output_count: u32,
    /// Unless it is zero, `bytes` are those of the longest segment.
    segment_count: u32,
    inputs: [usize; MOST_OPERANDS],
    outputs: [usize; MOST_OPERANDS],
    signal: Signal,
}

impl ReduceArgs {
    /// Addresses may have any alignment. An output of zero is absent. An output may be the input with its index, or under
    /// `Scan::None` any input; it overlaps nothing else. There are 1 to `MOST_OPERANDS` inputs.
    pub fn new(
        Reduction { operator, element }: Reduction,
        scan: Scan,
        count: usize,
        inputs: impl IntoIterator<Item = usize>,
        outputs: impl IntoIterator<Item = usize>,
    ) -> ReduceArgs {
        fn gather(addresses: impl IntoIterator<Item = usize>, bits: &mut usize) -> ([usize; MOST_OPERANDS], u32) {
            let (mut table, mut count) = ([0; _], 0);
            for address in addresses {
                table[count] = address;
                *bits |= address;
                count += 1;
            }
            (table, count as u32)
        }
        let mut bits = BYTES_PER_THREAD;
        let ((inputs, input_count), (outputs, output_count)) = (gather(inputs, &mut bits), gather(outputs, &mut bits));
        assert!(input_count > 0 && (scan == Scan::None || output_count == input_count));
        let (bytes, data_mask) = (element.span(count), element.data_mask().into());
        let (alignment, signal) = (1 << bits.trailing_zeros(), Signal::default());
        ReduceArgs {
            bytes,
            operator,
            element,
            scan,
            data_mask,
            alignment,
            input_count,
            output_count,
            segment_count: 0,
            inputs,
            outputs,
            signal,
        }
    }

    /// Reduces 1 to `MOST_SEGMENTS` ranges of the inputs' elements side by side, each to an output that overlaps nothing.
    /// Only `queue_reduce` takes it.
    pub fn of_segments(
        reduction: Reduction,
        inputs: impl IntoIterator<Item = usize>,
        segments: &[(Range<usize>, usize)],
    ) -> ReduceArgs {
        let (element, mut args) = (reduction.element, ReduceArgs::new(reduction, Scan::None, 0, inputs, [0]));
        for (index, (range, output)) in segments.iter().enumerate() {
            let (offset, bytes) = (range.start * element.extent(), element.span(range.len()));
            args.outputs[3 * index..][..3].copy_from_slice(&[*output, offset, bytes]);
            args.alignment = 1 << (args.alignment as usize | output | offset).trailing_zeros();
            args.bytes = args.bytes.max(bytes);
        }
        ReduceArgs { segment_count: segments.len() as u32, ..args }
    }
}

unsafe extern "C" {
    fn ferry_host_reduce(args: &ReduceArgs);
}

impl ReduceArgs {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// As the step kernel takes them, with only the operands that there are.
    pub(super) fn words(&self) -> impl Iterator<Item = u64> {
        let codes = [self.operator as u32, self.element as u32, self.scan as u32, self.data_mask];
        let sizes = [self.alignment, self.input_count, self.output_count, 0];
        let operands =
            self.inputs[..self.input_count as usize].iter().chain(&self.outputs[..self.output_count as usize]);
        let shape = bytemuck::cast::<_, [u64; 4]>([codes, sizes]);
        [self.bytes as u64].into_iter().chain(shape).chain(operands.map(|address| *address as u64))
    }

    /// Runs the kernel's code on this thread.
    ///
    /// # Safety
    /// Every operand is host memory, for its whole span.
    pub unsafe fn run_in_host_memory(&self) {
        // SAFETY: the caller's promise.
        unsafe { ferry_host_reduce(self) }
    }

    /// Does what a launch would, on copies in host memory, and returns when it is done.
    ///
    /// # Safety
    /// Every operand is device memory that `engine` can copy, for its whole span.
    pub unsafe fn run_on_host(&self, engine: &Engine) -> Result<()> {
        const PIECE_BYTES: usize = 256 << 10;
        let (inputs, outputs) = (self.input_count as usize, self.output_count as usize);
        let room = self.bytes.min(PIECE_BYTES).next_multiple_of(BYTES_PER_THREAD);
        let memory = Block::pageable((inputs + outputs) * room)?;
        let mut copies = (0..).map(|index| memory.address() + index * room);
        let mut piece = ReduceArgs { alignment: BYTES_PER_THREAD as u32, ..self.clone() };
        for operand in piece.inputs[..inputs].iter_mut().chain(&mut piece.outputs[..outputs]) {
            *operand = copies.next().filter(|_| *operand != 0).unwrap_or(0);
        }
        let pairs = |copies: [usize; MOST_OPERANDS], own: [usize; MOST_OPERANDS]| {
            copies.into_iter().zip(own).filter(|(copy, _)| *copy != 0)
        };
        for start in (0..self.bytes).step_by(PIECE_BYTES) {
            piece.bytes = PIECE_BYTES.min(self.bytes - start);
            // The padding in an output must stay as it is.
            let padded = pairs(piece.outputs, self.outputs).filter(|_| self.data_mask != 0xffff);
            // SAFETY: each copy in host memory has room for a piece, and the caller's promise covers the other end.
            unsafe {
                pairs(piece.inputs, self.inputs)
                    .chain(padded)
                    .try_for_each(|(copy, own)| engine.copy(copy, own + start, piece.bytes))?;
                piece.run_in_host_memory();
                pairs(piece.outputs, self.outputs)
                    .try_for_each(|(copy, own)| engine.copy(own + start, copy, piece.bytes))?;
            }
        }
        Ok(())
    }
}

impl Engine {
    /// # Safety
    /// This GPU's kernels can address every operand, for its whole span, until the kernel has ended.
    unsafe fn launch_reduce(&self, args: &ReduceArgs, stream: Stream) -> Result<()> {
        let each = if args.signal.done == 0 { BLOCKS_PER_MULTIPROCESSOR } else { SIGNALLING_BLOCKS_PER_MULTIPROCESSOR };
        let segments = args.segment_count.max(1);
        let most_blocks = (self.info.multiprocessors * each / segments).max(1);
        let blocks = args.bytes.div_ceil(THREADS as usize * BYTES_PER_THREAD).clamp(1, most_blocks as usize) as u32;
        // SAFETY: these are the kernel's arguments, and the caller's promise covers what they name.
        unsafe { self.launch(Kernel::Reduce, Grid { blocks: blocks * segments, threads: THREADS }, args, stream) }
    }

    /// Adds one launch. After an error nothing is under way.
    ///
    /// # Safety
    /// As for `launch_reduce`.
    pub unsafe fn queue_reduce(
        &'static self,
        kind: StreamKind,
        args: &ReduceArgs,
        writes_host: bool,
    ) -> Result<Completion> {
        let operands = (args.input_count + args.output_count) * args.segment_count.max(1);
        // A signal's fence is for GPUs only.
        if writes_host || args.bytes * operands as usize > MOST_SIGNALLING_BYTES {
            // SAFETY: the caller's promise.
            return self.submit(kind, |stream| unsafe { self.launch_reduce(args, stream) });
        }
        self.kernel(Kernel::Reduce)?;
        // SAFETY: the caller's promise.
        self.submit_launches(kind, |stream, signal| unsafe {
            self.launch_reduce(&ReduceArgs { signal, ..*args }, stream)
        })
    }

    /// Blocks until it has ended.
    ///
    /// # Safety
    /// As for `launch_reduce`.
    pub unsafe fn reduce(&self, args: &ReduceArgs) -> Result<()> {
        // SAFETY: the caller's promise.
        self.run(|stream| unsafe { self.launch_reduce(args, stream) })
    }
}
