//! Colours frames by their kind or, in a comparison, by how their share changed.

use super::graph::{AFTER, BEFORE, Graph, SAMPLES_AFTER, SAMPLES_BEFORE, share};
use crate::export::calls::Kind;

/// Four for each kind, so that neighbours differ. All are light enough for dark text.
const BY_KIND: [[&str; 4]; Kind::ALL.len()] = [
    ["#f9a65a", "#f79767", "#fbb268", "#f5a074"],
    ["#fbe08a", "#f9d97c", "#fce69c", "#f6dc92"],
    ["#93d39a", "#a3d98f", "#86cfa5", "#aadca6"],
    ["#93c1f0", "#a3cbf2", "#8ab8ea", "#a9c6f5"],
    ["#c9b3e6"; 4],
    ["#d5d9de"; 4],
];
/// From the largest fall, by way of no change, to the largest rise.
const BY_CHANGE: [&str; 9] =
    ["#6aa6e8", "#8dbcee", "#b0d1f4", "#d2e5f9", "#e4e5e7", "#fbd9d3", "#f9b8ad", "#f59586", "#f0705f"];
const STEPS: usize = BY_CHANGE.len() / 2;
/// A change within this many standard errors is taken for noise.
const NOISE: f64 = 3.0;

pub struct Colouring {
    pub palette: &'static [&'static str],
    /// For each node, an index into the palette.
    pub of_node: Vec<u8>,
    pub legend: Vec<(&'static str, &'static str)>,
}

impl Colouring {
    pub fn new(graph: &Graph<'_>) -> Self {
        if graph.compared.is_some() { Self::by_change(graph) } else { Self::by_kind(graph) }
    }

    fn by_kind(graph: &Graph<'_>) -> Self {
        let of_frame: Vec<_> = (graph.frames.iter())
            .map(|frame| frame.kind as u8 * 4 + (crc32fast::hash(frame.name.as_bytes()) % 4) as u8)
            .collect();
        let of_node: Vec<_> = graph.nodes.iter().map(|node| of_frame[node.frame as usize]).collect();
        let is_used = |&kind: &Kind| kind != Kind::Group && of_node.iter().any(|colour| colour / 4 == kind as u8);
        let legend = Kind::ALL.into_iter().filter(is_used).map(|kind| (kind.name(), BY_KIND[kind as usize][0]));
        Self { palette: BY_KIND.as_flattened(), legend: legend.collect(), of_node }
    }

    fn by_change(graph: &Graph<'_>) -> Self {
        let totals: Vec<_> = (0..graph.columns.len()).map(|column| graph.totals(column)).collect();
        let change = |node: usize| {
            let [before, after] = [BEFORE, AFTER].map(|column| share(totals[column][node], totals[column][0]));
            let error = totals.get(SAMPLES_AFTER).map_or(0.0, |counts| {
                let [first, second] = [totals[SAMPLES_BEFORE][0], counts[0]].map(|count| count.max(1) as f64);
                let pooled = (before * first + after * second) / (first + second);
                (pooled * (1.0 - pooled) * (1.0 / first + 1.0 / second)).max(0.0).sqrt()
            });
            if (after - before).abs() > NOISE * error { after - before } else { 0.0 }
        };
        let changes: Vec<_> = (0..graph.nodes.len()).map(change).collect();
        let largest = changes.iter().fold(f64::MIN_POSITIVE, |largest, change| largest.max(change.abs()));
        let colour = |&change: &f64| STEPS as f64 + (change.abs() / largest * STEPS as f64).ceil().copysign(change);
        Self {
            palette: &BY_CHANGE,
            of_node: changes.iter().map(|change| colour(change) as u8).collect(),
            legend: vec![
                ("larger share", BY_CHANGE[2 * STEPS]),
                ("smaller share", BY_CHANGE[0]),
                ("within noise", BY_CHANGE[STEPS]),
            ],
        }
    }
}
