//! Capturing a stream's work as a graph, and replaying it.

use std::sync::Arc;

use crate::call::{Array, Out, api};
use crate::capture::{self, Mode, Node, THREAD_MODE};
use crate::error::{Error, require};
use crate::handles::{Handle, Handles};
use crate::stream::{Stream, is_null_stream};

/// Graphs and their executable forms are alike here.
static GRAPHS: Handles<Vec<Node>> = Handles::new(Error::INVALID_VALUE);

api! { Runtime:
    fn hipStreamBeginCapture(stream: Handle, mode: u32) {
        require(!is_null_stream(stream), Error::CAPTURE_UNSUPPORTED)?;
        Stream::get(stream)?.begin_capture(Mode::new(mode as usize)?)
    }

    fn hipStreamEndCapture(stream: Handle, out: Out<Handle>) {
        let nodes = Stream::get(stream)?.end_capture()?;
        out.set_with(|| Ok(GRAPHS.insert(Arc::new(nodes))))
    }

    fn hipStreamIsCapturing(stream: Handle, out: Out<u32>) {
        if is_null_stream(stream) {
            return require(capture::is_null_stream_usable(), Error::CAPTURE_IMPLICIT).and_then(|()| out.set(0));
        }
        out.set(Stream::get(stream)?.capture().map_or(0, |capture| 1 + u32::from(capture.is_invalid())))
    }

    fn hipThreadExchangeStreamCaptureMode(mode: Array<u32>) {
        mode.as_out().set(THREAD_MODE.replace(Mode::new(mode.get(1)?[0] as usize)?) as u32)
    }

    fn hipGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) {
        out.set_with(|| Ok(GRAPHS.insert(GRAPHS.get(graph)?)))
    }

    fn hipGraphLaunch(graph: Handle, stream: Handle) {
        let nodes = GRAPHS.get(graph)?;
        Stream::get(stream)?.enqueue(move || nodes.iter().for_each(|node| node())).map(drop)
    }

    fn hipGraphDestroy(graph: Handle) {
        GRAPHS.remove(graph).map(drop)
    }

    fn hipGraphExecDestroy(graph: Handle) {
        GRAPHS.remove(graph).map(drop)
    }
}
