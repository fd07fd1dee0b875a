//! The race's table and chart.

use syncline_lab::race::Workload;

pub const METHODS: [&str; 2] = ["transaction", "table"];
const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs");
/// The table's place in the manual is between two of these.
const MARK: &str = "<!-- make bench -->\n";
const COLOURS: [&str; 2] = ["#1f6fb2", "#8dbfe8"];

pub struct Figures {
    pub workload: Workload,
    pub rival_seconds: f64,
    /// How many times as fast each method is.
    pub ratios: [f64; 2],
}

pub fn table(sets: &[Vec<Figures>]) -> String {
    let mut text = "| Workload | Changes | Built-in | Method `transaction` | Method `table` |\n|---|---|---|---|---|\n"
        .to_string();
    for set in sets.iter().filter(|set| !set.is_empty()) {
        for Figures { workload: Workload { name, about, .. }, rival_seconds, ratios: [first, second] } in set {
            text += &format!("| {name} | {about} | {rival_seconds:.1} s | {first:.2}x | {second:.2}x |\n");
        }
        let [first, second] =
            [0, 1].map(|at| set.iter().map(|one| one.ratios[at]).product::<f64>().powf(1.0 / set.len() as f64));
        text += &format!("| | geometric mean of these {} | | **{first:.2}x** | **{second:.2}x** |\n", set.len());
    }
    text
}

fn chart(all: &[&Figures]) -> String {
    let most = all.iter().flat_map(|one| one.ratios).fold(1.0, f64::max);
    let (x, bottom) = (|ratio: f64| 80.0 + 500.0 * ratio / most, 40 + 34 * all.len());
    let mut shapes = String::new();
    for (at, (method, colour)) in METHODS.iter().zip(COLOURS).enumerate() {
        let left = 80 + 180 * at;
        shapes += &format!(
            "<path d='M{left} 10h12v12h-12z' fill='{colour}'/><text x='{}' y='21'>method {method}</text>\n",
            left + 18
        );
        for (row, one) in all.iter().enumerate() {
            let (top, ratio) = (40 + 34 * row + 13 * at, one.ratios[at]);
            shapes += &format!(
                "<path d='M80 {top}H{0:.0}v12H80z' fill='{colour}'/><text x='{0:.0}' dx='4' y='{top}' dy='10'>{ratio:.2}x</text>\n",
                x(ratio)
            );
        }
    }
    for (row, one) in all.iter().enumerate() {
        shapes += &format!("<text x='72' y='{}' text-anchor='end'>{}</text>\n", 57 + 34 * row, one.workload.name);
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='{}' font-family='sans-serif' font-size='12'>
<rect width='100%' height='100%' fill='white'/>
{shapes}<path d='M{1:.0} 34V{bottom}' stroke='black' stroke-dasharray='3'/>
<text x='{1:.0}' y='{bottom}' dy='14' text-anchor='middle'>built-in</text>
</svg>\n",
        bottom + 24,
        x(1.0)
    )
}

pub fn publish(sets: &[Vec<Figures>]) {
    let page = format!("{DOCS}/performance.md");
    let text = std::fs::read_to_string(&page).unwrap();
    let [before, _, after] = text.split(MARK).collect::<Vec<_>>()[..] else { panic!("{page} needs two of {MARK}") };
    std::fs::write(
        &page,
        [before, &format!("\n{}\n![The ratios as a chart](race.svg)\n\n", table(sets)), after].join(MARK),
    )
    .unwrap();
    std::fs::write(format!("{DOCS}/race.svg"), chart(&sets.iter().flatten().collect::<Vec<_>>())).unwrap();
}
