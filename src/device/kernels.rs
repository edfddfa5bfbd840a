//! The kernel modules: source for HIP, and the PTX that `scripts/kernels` makes of it for CUDA.

pub struct Source {
    pub name: &'static str,
    body: &'static str,
    pub ptx: &'static str,
}

/// What a module may include. The compilers are given no files.
const HEADERS: [(&str, &str); 4] = [
    ("combine.h", include_str!("kernels/combine.h")),
    ("layout.h", include_str!("kernels/layout.h")),
    ("signal.h", include_str!("kernels/signal.h")),
    ("span.h", include_str!("kernels/span.h")),
];

impl Source {
    fn in_dialect(&self, dialect: &str) -> String {
        let include =
            |text: String, (name, header): &(&str, &str)| text.replace(&format!("#include \"{name}\""), header);
        HEADERS.iter().fold([dialect, self.body].concat(), include)
    }

    pub fn text(&self) -> String {
        self.in_dialect(include_str!("kernels/portable.h"))
    }

    pub fn opencl_text(&self) -> String {
        self.in_dialect(include_str!("kernels/opencl.h"))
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
    STEPS "steps",
}
