//! The kernel modules: source for HIP, and the PTX that `scripts/kernels` makes of it for CUDA.

pub struct Source {
    pub name: &'static str,
    body: &'static str,
    pub ptx: &'static str,
}

impl Source {
    pub fn text(&self) -> String {
        [include_str!("kernels/portable.h"), self.body].concat()
    }

    pub fn opencl_text(&self) -> String {
        [include_str!("kernels/opencl.h"), self.body].concat()
    }
}

macro_rules! modules {
    ($($constant:ident $name:literal,)*) => {
        $(pub static $constant: Source = Source {
            name: $name,
            body: include_str!(concat!("kernels/", $name, ".cu")),
            ptx: include_str!(concat!("kernels/", $name, ".ptx")),
        };)*
        pub static ALL: &[&Source] = &[$(&$constant),*];
    };
}

modules! {
    BENCH "bench",
    COPY "copy",
    PACK "pack",
    REDUCE "reduce",
}
