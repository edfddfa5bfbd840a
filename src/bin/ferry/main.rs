//! The `ferry` command.

mod awareness;
mod bench;
mod bind;
mod contender;
mod doctor;
mod install;
mod launch;
mod mca;
mod open_mpi;
mod self_test;
mod topology;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Makes the Open MPI on PATH GPU-aware
#[derive(Parser)]
#[command(name = "ferry", version)]
enum Cli {
    /// Run mpirun with ferry loaded
    Run {
        /// Use the emulated GPU
        #[arg(long)]
        emulate: bool,
        /// Give each rank the GPU nearest to its cores as device 0, spread evenly
        #[arg(long)]
        bind_gpu: bool,
        /// Passed to mpirun as they are
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        mpirun_arguments: Vec<OsString>,
    },
    /// Print the settings of `ferry run` as shell exports
    Env {
        /// Use the emulated GPU
        #[arg(long)]
        emulate: bool,
    },
    /// Say what will work on this machine, and how to mend what will not
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Check every path with real jobs, in about a minute, and print a report to send in
        #[arg(long)]
        self_test: bool,
        #[command(flatten)]
        options: self_test::Options,
    },
    /// Measure ferry beside the stock transports and the bare driver
    Bench(bench::Options),
    /// Choose a rank's GPU, and become its program
    #[command(hide = true)]
    BindRank {
        #[arg(required = true)]
        words: Vec<OsString>,
    },
    /// Be one process of a benchmark
    #[command(hide = true)]
    BenchRank(bench::rank::Options),
    /// Be one process of the self-test
    #[command(hide = true)]
    SelfTestRank(self_test::rank::Options),
    /// Print as JSON how to start ferry and each stock transport
    #[command(hide = true)]
    Contenders {
        #[arg(long)]
        memory: contender::Memory,
        #[command(flatten)]
        choice: contender::Choice,
    },
}

fn main() -> ExitCode {
    let outcome = match Cli::parse() {
        Cli::Run { emulate, bind_gpu, mpirun_arguments } => launch::run(emulate, bind_gpu, mpirun_arguments),
        Cli::BindRank { words } => bind::run(&words),
        Cli::Env { emulate } => launch::print_exports(emulate),
        Cli::Doctor { json, self_test: true, options } => self_test::run(&options, json),
        Cli::Doctor { json, .. } => doctor::run(json),
        Cli::Bench(options) => bench::run(&options),
        Cli::BenchRank(options) => bench::rank::run(&options),
        Cli::SelfTestRank(options) => self_test::rank::run(&options),
        Cli::Contenders { memory, choice } => contender::print_json(&choice, memory),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferry: {error:#}");
            ExitCode::FAILURE
        }
    }
}
