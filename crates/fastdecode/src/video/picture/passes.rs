//! The vertical and the horizontal pass of the resize.

use std::array;
use std::borrow::Cow;
use std::hint::black_box;

use super::Plane;
use super::lanes::{Filter, Instructions, LANES, Lanes, Tile, Weight};

const _: () = assert!(cfg!(target_endian = "little"));

/// The vertical filter takes this many columns at a time, and gives the even ones in one vector and
/// the odd ones in another.
pub const STEP: usize = 2 * LANES;

/// What a sum has lost on average by rounding each of its products down.
#[inline(always)]
fn loss(products: usize) -> Lanes {
    [products.div_ceil(2) as u16; LANES]
}

/// Sets row `y` of `steps` to the weighted sum of the first rows of `plane`.
#[inline(always)]
pub fn filter_down(
    cpu: impl Instructions,
    plane: Plane,
    bit_depth: u32,
    weights: &[Weight],
    steps: &mut [[Tile; 2]],
    y: usize,
) {
    // The last step may reach past the end of the plane, into columns that no filter uses.
    let needed = (weights.len() - 1) * plane.stride + steps.len() * STEP * bit_depth.div_ceil(8) as usize;
    let mut bytes = Cow::Borrowed(plane.bytes);
    if bytes.len() < needed {
        bytes.to_mut().resize(needed, 0);
    }
    let mut done = 0;
    while done < weights.len() {
        let rows = Plane { bytes: &bytes[done * plane.stride..], ..plane };
        let (weights, is_first) = (&weights[done..], done == 0);
        done += match (bit_depth, weights.len()) {
            (9.., _) => add_deep_row(cpu, rows.bytes, bit_depth, weights[0], steps, y, is_first),
            (_, 1) => add_rows::<1>(cpu, rows, weights, steps, y, is_first),
            (_, 2) => add_rows::<2>(cpu, rows, weights, steps, y, is_first),
            (_, 3) => add_rows::<3>(cpu, rows, weights, steps, y, is_first),
            (_, 4) => add_rows::<4>(cpu, rows, weights, steps, y, is_first),
            _ => add_rows::<5>(cpu, rows, weights, steps, y, is_first),
        };
    }
}

/// Adds `N` weighted rows of bytes to row `y` of `steps`, and gives `N`.
#[inline(always)]
fn add_rows<const N: usize>(
    cpu: impl Instructions,
    plane: Plane,
    weights: &[Weight],
    steps: &mut [[Tile; 2]],
    y: usize,
    is_first: bool,
) -> usize {
    let count = steps.len();
    let rows: [_; N] =
        array::from_fn(|row| &plane.bytes[row * plane.stride..].as_chunks::<STEP>().0[..count]);
    let (zero, loss) = (Lanes::default(), loss(N));

    let weights: &[Weight; N] = weights.first_chunk().expect("N is at most their number");
    for (step, tiles) in (0..count).zip(steps) {
        // Left to hoist the weights, LLVM widens them and then narrows them again for each product.
        let weights = black_box(weights);
        let (mut even, mut odd) = (zero, zero);
        for (row, &weight) in rows.iter().zip(weights) {
            let pairs = bytemuck::cast(row[step]);
            even = cpu.add_products(even, cpu.shift_left(pairs, 8), weight);
            odd = cpu.add_products(odd, pairs, weight);
        }
        // Read as one number, two bytes are the odd sample plus 1/256 of the even one.
        odd = cpu.subtract_256th(odd, even);
        for (tile, sum) in tiles.iter_mut().zip([even, odd]) {
            let sum = cpu.add(sum, loss);
            tile[y] = if is_first { sum } else { cpu.add(sum, tile[y]) };
        }
    }
    N
}

/// As `add_rows`, for one row of samples of more than 8 bits.
#[inline(always)]
fn add_deep_row(
    cpu: impl Instructions,
    row: &[u8],
    bit_depth: u32,
    weight: Weight,
    steps: &mut [[Tile; 2]],
    y: usize,
    is_first: bool,
) -> usize {
    for (tiles, bytes) in steps.iter_mut().zip(row.as_chunks::<{ 2 * STEP }>().0) {
        let pairs: [[u16; 2]; LANES] = bytemuck::cast(*bytes);
        for (parity, tile) in tiles.iter_mut().enumerate() {
            let values = cpu.shift_left(array::from_fn(|x| pairs[x][parity]), 16 - bit_depth);
            tile[y] = cpu.add_products(if is_first { Lanes::default() } else { tile[y] }, values, weight);
        }
    }
    1
}

/// Filters a transposed band and transposes it back. `taps` is the filter's, as a constant.
#[inline(always)]
pub fn filter_across(
    cpu: impl Instructions,
    columns: &[Lanes],
    filter: &Filter,
    taps: usize,
    spare: &mut Tile,
    band: &mut [Tile],
) {
    let tiles = filter.runs.chunks(LANES).zip(filter.weights.chunks(LANES * taps));
    for (tile, (runs, weights)) in band.iter_mut().zip(tiles) {
        for ((output, &(left, _)), weights) in spare.iter_mut().zip(runs).zip(weights.chunks_exact(taps)) {
            let mut sums = Lanes::default();
            for (column, &weight) in columns[left as usize..left as usize + taps].iter().zip(weights) {
                sums = cpu.add_products(sums, *column, weight);
            }
            *output = cpu.add(sums, loss(taps));
        }
        cpu.transpose(spare, |y, row| tile[y] = row);
    }
}
