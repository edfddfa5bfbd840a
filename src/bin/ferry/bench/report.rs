//! Results as tables and as JSON, in the forms that scripts/osu also writes.

use std::collections::BTreeMap;
use std::{env, fmt};

use serde_json::{Value, json};

use super::Benchmark;
use super::application::Allocator;
use super::job::{Outcome, Setup};
use super::name_of;
use super::step::Form;
use crate::contender::{Contender, Role};

#[derive(Clone, Copy)]
pub enum Unit {
    Microseconds,
    MegabytesPerSecond,
}

impl Unit {
    fn symbol(self) -> &'static str {
        match self {
            Self::Microseconds => "us",
            Self::MegabytesPerSecond => "MB/s",
        }
    }

    /// How many times faster `ours` is.
    fn gain(self, ours: f64, theirs: f64) -> f64 {
        match self {
            Self::Microseconds => theirs / ours,
            Self::MegabytesPerSecond => ours / theirs,
        }
    }
}

pub struct Column {
    pub name: String,
    pub role: Role,
    pub form: Form,
    pub notes: Vec<String>,
    samples: BTreeMap<usize, Vec<f64>>,
    stats: Vec<String>,
}

impl Column {
    pub fn new(contender: &Contender, form: Form) -> Self {
        let name = &contender.name;
        Self {
            name: if form == Form::Synchronised { name.clone() } else { format!("{name} {}", name_of(form)) },
            form,
            role: contender.role,
            notes: vec![],
            samples: BTreeMap::new(),
            stats: vec![],
        }
    }

    pub fn add(&mut self, outcome: Outcome) {
        for (size, value) in outcome.results {
            self.samples.entry(size).or_default().push(value);
        }
        self.notes.extend(outcome.failure);
        self.stats = outcome.stats;
    }

    fn median(&self, size: usize) -> Option<f64> {
        let mut values = self.samples.get(&size)?.clone();
        values.sort_by(f64::total_cmp);
        Some(values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]))
    }
}

pub struct Table {
    pub benchmark: &'static Benchmark,
    pub ranks: usize,
    pub memory: Allocator,
    pub sizes: Vec<usize>,
    pub columns: Vec<Column>,
}

impl Table {
    fn with_role(&self, role: Role) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(move |column| column.role == role)
    }

    /// How many times faster than the best peer.
    fn gain(&self, column: &Column, size: usize) -> Option<f64> {
        let ours = column.median(size)?;
        let peers = self.with_role(Role::Peer).filter_map(|peer| peer.median(size));
        peers.map(|theirs| self.benchmark.unit.gain(ours, theirs)).reduce(f64::min)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let has_peer = self.with_role(Role::Peer).next().is_some();
        let compared: Vec<_> = self.with_role(Role::Ferry).filter(|_| has_peer).collect();
        let names = self.columns.iter().map(|column| column.name.clone());
        let headings: Vec<_> = names.chain(compared.iter().map(|column| format!("{} gain", column.name))).collect();
        let line = |first: &dyn fmt::Display, cells: &[String]| {
            let padded =
                cells.iter().zip(&headings).map(|(cell, heading)| format!("  {cell:>0$}", heading.len().max(12)));
            format!("{first:<10}{}", padded.collect::<String>()).trim_end().to_owned()
        };

        let Benchmark { name, about, unit, .. } = self.benchmark;
        let memory =
            if self.memory == Allocator::Device { String::new() } else { format!(", {} memory", name_of(self.memory)) };
        writeln!(out, "# {name} ({}), {} ranks{memory}, data checked: {about}", unit.symbol(), self.ranks)?;
        writeln!(out, "{}", line(&"# Size", &headings))?;
        for &size in &self.sizes {
            let medians = self.columns.iter().map(|column| column.median(size).map(|median| format!("{median:.2}")));
            let gains = compared.iter().map(|column| self.gain(column, size).map(|gain| format!("{gain:.2}x")));
            writeln!(out, "{}", line(&size, &medians.chain(gains).map(Option::unwrap_or_default).collect::<Vec<_>>()))?;
        }
        for column in &self.columns {
            column.notes.iter().try_for_each(|note| writeln!(out, "# {}: {note}", column.name))?;
        }
        Ok(())
    }
}

pub fn json(tables: &[Table], setup: &Setup) -> Value {
    let describe_column = |column: &Column| {
        let Column { name, role, notes, samples, stats, .. } = column;
        let medians: BTreeMap<_, _> = samples.keys().map(|&size| (size, column.median(size))).collect();
        json!({ "name": name, "role": role, "samples": samples, "medians": medians, "notes": notes, "stats": stats })
    };
    let describe_table = |table: &Table| {
        let columns: Vec<_> = table.columns.iter().map(describe_column).collect();
        let Benchmark { name, unit, .. } = table.benchmark;
        json!({ "benchmark": name, "unit": unit.symbol(), "ranks": table.ranks, "memory": table.memory, "columns": columns })
    };
    json!({
        "backend": setup.backend.name(),
        "emulated": setup.emulated,
        "mps": env::var_os("FERRY_MPS").is_some(),
        "tables": tables.iter().map(describe_table).collect::<Vec<_>>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::point_to_point::{BANDWIDTH, LATENCY};

    fn column(name: &str, role: Role, values: &[f64]) -> Column {
        let samples = BTreeMap::from([(8, values.to_vec())]);
        Column { form: Form::Synchronised, name: name.into(), role, notes: vec![], samples, stats: vec![] }
    }

    #[test]
    fn the_gain_is_of_medians_and_over_the_best_peer() {
        for (benchmark, gain) in [(&LATENCY, "3.00x"), (&BANDWIDTH, "0.25x")] {
            let columns = vec![
                column("ferry", Role::Ferry, &[90.0, 1.0, 2.0]),
                column("smcuda", Role::Peer, &[8.0]),
                column("ucx", Role::Peer, &[7.0, 5.0]),
                column("driver", Role::Floor, &[0.5]),
            ];
            let text =
                Table { memory: Allocator::Device, benchmark, ranks: 2, sizes: vec![8, 16], columns }.to_string();
            let rows: Vec<Vec<_>> = text.lines().skip(2).map(|line| line.split_whitespace().collect()).collect();
            assert_eq!(rows, [vec!["8", "2.00", "8.00", "6.00", "0.50", gain], vec!["16"]]);
        }
    }
}
