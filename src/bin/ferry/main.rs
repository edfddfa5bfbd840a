//! The `ferry` command.

mod contender;
mod install;
mod launch;
mod mca;
mod open_mpi;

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
    /// Print as JSON how to start ferry and each stock transport
    #[command(hide = true)]
    Contenders {
        #[arg(long)]
        memory: contender::Memory,
        #[command(flatten)]
        choice: contender::Choice,
    },
}

/// A name as it is typed, in the form in which it is compared.
fn tidy_name(typed: &str) -> Result<String, std::convert::Infallible> {
    Ok(typed.trim().to_lowercase())
}

fn main() -> ExitCode {
    let outcome = match Cli::parse() {
        Cli::Run { emulate, mpirun_arguments } => launch::run(emulate, &mpirun_arguments),
        Cli::Env { emulate } => launch::print_exports(emulate),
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
