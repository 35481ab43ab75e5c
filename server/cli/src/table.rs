//! Tables for people.

use std::fmt;

use crate::output::escape;

#[derive(Debug, Clone, Copy)]
pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

#[derive(Debug)]
pub struct Table<const N: usize> {
    columns: [Column; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    pub fn new(columns: [Column; N]) -> Self {
        Self { columns, rows: vec![columns.map(|(Column::Left(title) | Column::Right(title))| title.to_owned())] }
    }

    pub fn row(&mut self, cells: [String; N]) {
        self.rows.push(cells.map(escape));
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |cell: &str| cell.chars().count();
        let widths: [usize; N] =
            std::array::from_fn(|i| self.rows.iter().map(|row| width(&row[i])).fold(0, usize::max));
        let lines = self.rows.iter().map(|row| {
            let cells: [String; N] = std::array::from_fn(|i| {
                let padding = " ".repeat(widths[i] - width(&row[i]));
                match self.columns[i] {
                    Column::Left(_) => format!("{}{padding}", row[i]),
                    Column::Right(_) => format!("{padding}{}", row[i]),
                }
            });
            cells.join("  ").trim_end().to_owned()
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_escaped_and_aligned() {
        let mut table = Table::new([Column::Left("NAME"), Column::Right("N"), Column::Left("NOTE")]);
        table.row(["é\nb".into(), "100".into(), "x".into()]);
        table.row(["longer".into(), "2".into(), String::new()]);
        assert_eq!(table.to_string(), "NAME      N  NOTE\né\\nb    100  x\nlonger    2");
    }
}
