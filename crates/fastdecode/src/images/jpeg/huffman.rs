//! Huffman tables, built so that one look-up usually gives a whole coefficient.

use super::bits::{Bits, extend};
use super::standard_tables;
use crate::images::{ImageError, Result};

pub const LOOKUP_BITS: u32 = 11;
const SYMBOL_BITS: u32 = 9;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Dc,
    Ac,
}

/// A code together with the value bits after it.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct Step {
    pub length: u8,
    /// How far on the coefficient lies in zigzag order, or one of the two constants.
    pub advance: u8,
    pub value: i16,
}

impl Step {
    /// Both lead out of any block, so the inner loop needs one test for all rare cases.
    pub const END_OF_BLOCK: u8 = 128;
    pub const TOO_LONG: u8 = 255;
    const MISS: Self = Self { length: 0, advance: Self::TOO_LONG, value: 0 };
}

pub struct Table {
    /// Sixteen counts of codes by length, then the symbols, as in the file.
    definition: Vec<u8>,
    steps: [Step; 1 << LOOKUP_BITS],
    /// Length and symbol of the short codes; length 0 for the others.
    short_codes: [(u8, u8); 1 << SYMBOL_BITS],
    /// By length: the first code that is not in use, and what turns a code into an index of `definition`.
    limits: [(u32, u32); 17],
}

impl Table {
    fn build(definition: &[u8], class: Class) -> Result<Box<Self>> {
        let mut table = Box::new(Self {
            definition: definition.to_vec(),
            steps: [Step::MISS; _],
            short_codes: [(0, 0); _],
            limits: [(0, 0); _],
        });
        let (mut code, mut index) = (0, 16);
        for length in 1..=16 {
            for _ in 0..definition[length as usize - 1] {
                let symbol = definition[index as usize];
                if code >> length != 0 || (class == Class::Dc && symbol > 15) {
                    return Err(ImageError::corrupt("a Huffman table is impossible"));
                }
                table.insert(code, length, symbol, class);
                code += 1;
                index += 1;
            }
            table.limits[length as usize] = (code, u32::wrapping_sub(index, code));
            code <<= 1;
        }
        Ok(table)
    }

    fn insert(&mut self, code: u32, length: u32, symbol: u8, class: Class) {
        let starting_with =
            |prefix: u32, spare: u32| (prefix << spare) as usize..((prefix + 1) << spare) as usize;
        if let Some(spare) = SYMBOL_BITS.checked_sub(length) {
            self.short_codes[starting_with(code, spare)].fill((length as u8, symbol));
        }
        let size = u32::from(symbol & 15);
        let advance = match (class, symbol) {
            (Class::Ac, 0) => Step::END_OF_BLOCK,
            (Class::Ac, 0x10..0xF0) if size == 0 => return,
            _ => (symbol >> 4) + 1,
        };
        if let Some(spare) = LOOKUP_BITS.checked_sub(length + size) {
            for bits in 0..1 << size {
                let step = Step { length: (length + size) as u8, advance, value: extend(bits, size) };
                self.steps[starting_with(code << size | bits, spare)].fill(step);
            }
        }
    }

    /// Whether the code that is all zero bits stands for the end of a block.
    pub fn zeros_end_block(&self) -> bool {
        self.steps[0].advance == Step::END_OF_BLOCK
    }

    /// Takes at most `LOOKUP_BITS` bits, and none if the step is `TOO_LONG`.
    #[inline(always)]
    pub fn step(&self, bits: &mut Bits) -> &Step {
        let step = &self.steps[bits.peek(LOOKUP_BITS) as usize];
        bits.skip(step.length.into());
        step
    }

    /// Takes one code, as (run of zeros, size of the value), and leaves 40 bits available.
    #[inline(always)]
    pub fn symbol(&self, bits: &mut Bits) -> Option<(usize, u32)> {
        bits.refill();
        let (length, symbol) = match self.short_codes[bits.peek(SYMBOL_BITS) as usize] {
            (0, _) => self.long_code(bits.peek(16))?,
            found => found,
        };
        bits.skip(length.into());
        Some(((symbol >> 4).into(), (symbol & 15).into()))
    }

    fn long_code(&self, next: u32) -> Option<(u8, u8)> {
        (SYMBOL_BITS as u8 + 1..=16).find_map(|length| {
            let (code, (limit, offset)) = (next >> (16 - length), self.limits[usize::from(length)]);
            (code < limit).then(|| (length, self.definition[code.wrapping_add(offset) as usize]))
        })
    }

    /// Takes the difference between a block's DC coefficient and the one before.
    #[inline(always)]
    pub fn dc_difference(&self, bits: &mut Bits) -> Option<i16> {
        bits.refill();
        let step = self.step(bits);
        if step.advance != Step::TOO_LONG {
            return Some(step.value);
        }
        let (_, size) = self.symbol(bits)?;
        Some(extend(bits.take(size), size))
    }
}

/// Four tables of each class. They outlive a picture, since the next one mostly has the same.
#[derive(Default)]
pub struct Tables {
    built: [[Option<Box<Table>>; 4]; 2],
    defined: [[bool; 4]; 2],
}

impl Tables {
    pub fn start_picture(&mut self) {
        self.defined = Default::default();
    }

    /// Reads a DHT segment.
    pub fn read(&mut self, mut content: &[u8]) -> Result<()> {
        let malformed = || ImageError::corrupt("a Huffman table is malformed");
        while let Some((&id, rest)) = content.split_first() {
            let class = match id {
                0x00..=0x03 => Class::Dc,
                0x10..=0x13 => Class::Ac,
                _ => return Err(malformed()),
            };
            let symbols: usize = rest.iter().take(16).map(|&count| usize::from(count)).sum();
            let definition;
            (definition, content) = rest.split_at_checked(16 + symbols).ok_or_else(malformed)?;
            self.define(class, usize::from(id & 3), definition)?;
        }
        Ok(())
    }

    /// Motion JPEG, which webcams write, leaves its tables out and means the standard's examples.
    pub fn fill_in_standard(&mut self) -> Result<()> {
        for (class, slot, definition) in standard_tables::TABLES {
            if !self.defined[class as usize][slot] {
                self.define(class, slot, definition)?;
            }
        }
        Ok(())
    }

    fn define(&mut self, class: Class, slot: usize, definition: &[u8]) -> Result<()> {
        let table = &mut self.built[class as usize][slot];
        if table.as_ref().is_none_or(|table| table.definition != definition) {
            *table = Some(Table::build(definition, class)?);
        }
        self.defined[class as usize][slot] = true;
        Ok(())
    }

    pub fn get(&self, class: Class, slot: usize) -> Result<&Table> {
        let defined = self.defined[class as usize].get(slot) == Some(&true);
        let table = if defined { self.built[class as usize][slot].as_deref() } else { None };
        table.ok_or_else(|| ImageError::corrupt("a scan uses a Huffman table that is not defined"))
    }
}
