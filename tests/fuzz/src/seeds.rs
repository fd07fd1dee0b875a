//! A sound input or two for each target.

use syncline_common::Position;
use syncline_common::frame::PREFIX_BYTES;
use syncline_common::packing::{self, Packing};
use syncline_common::queue_file::{Head, Section};

fn joined<T: AsRef<[u8]>>(pieces: &[T]) -> Vec<u8> {
    pieces.iter().map(T::as_ref).flat_map(|piece| [&(piece.len() as u16).to_be_bytes(), piece].concat()).collect()
}

fn text(value: &str) -> Vec<u8> {
    [b"t", &(value.len() as u32).to_be_bytes()[..], value.as_bytes()].concat()
}

pub fn pgoutput() -> Vec<Vec<u8>> {
    let column = |name: &str| [b"\x01", name.as_bytes(), b"\0\0\0\0\x19\xff\xff\xff\xff"].concat();
    let marks = |tag: &[u8], at: u64| [tag, &at.to_be_bytes(), &(at + 8).to_be_bytes(), &[0; 12], b"x\0"].concat();
    let changes = [
        [&b"R\0\0\0\x07public\0t\0d\0\x02"[..], &column("id"), &column("v")].concat(),
        [&b"R\0\0\0\x08syncline\0events\0d\0\x03"[..], &column("id"), &column("link"), &column("body")].concat(),
        [&b"I\0\0\0\x07N\0\x02"[..], &text("1"), b"n"].concat(),
        [&b"U\0\0\0\x07K\0\x02"[..], &text("1"), b"nN\0\x02", &text("2"), b"u"].concat(),
        [&b"D\0\0\0\x07O\0\x02"[..], &text("2"), &text("old")].concat(),
        b"T\0\0\0\x01\0\0\0\0\x07".into(),
        [&b"I\0\0\0\x08N\0\x03"[..], &text("1"), &text("link"), &text(r#"{"code": "7"}"#)].concat(),
    ];
    vec![
        joined(&[&[marks(b"B", 50)], &changes[..], &[marks(b"C\0", 50)]].concat()),
        joined(&[&[marks(b"b", 50)], &changes[..], &[marks(b"P\0", 50), marks(b"K\0", 90)]].concat()),
    ]
}

fn frame() -> Vec<u8> {
    super::decode(&pgoutput()[1]).unwrap()[0].bytes().to_vec()
}

pub fn frames() -> Vec<Vec<u8>> {
    let content = frame().split_off(PREFIX_BYTES);
    let (header, packed) = content.split_at(4 + usize::from(content[3]));
    let body = packing::unpack(packed).unwrap();
    let long = [body.clone(), b"C\0\0\0\0\0\0\0\x09".repeat(300)].concat();
    let dense = Packing::Dense.pack(&long, [&[0], header].concat());
    vec![[&[0], &content[..]].concat(), [&[1], &body[..]].concat(), dense]
}

pub fn queue_files() -> Vec<Vec<u8>> {
    let (link, origin, span) = ("link".parse().unwrap(), "origin".into(), (Position(1), Position(99)));
    let sections = [
        Section::Head(Head { link, origin, number: 1, span, starts: true }),
        Section::Table(7, vec!["id".into()]),
        Section::Rows(Packing::Quick.pack(b"1\n2\n", Vec::new()).into()),
    ];
    let contents = sections.map(|section| section.encode()[PREFIX_BYTES..].to_vec());
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../formats/1")).unwrap().flatten();
    let stored = files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|end| end == "synq"));
    let mut seeds = vec![[vec![1], joined(&contents), joined(&[[b"F", &frame()[..]].concat()])].concat()];
    for path in stored {
        let (mut reader, mut contents) = (syncline_common::queue_file::Reader::open(&path).unwrap(), Vec::new());
        while let Some((_, bytes)) = reader.section().unwrap() {
            contents.push(bytes.slice(PREFIX_BYTES..));
        }
        seeds.extend([[vec![0], std::fs::read(path).unwrap()].concat(), [vec![1], joined(&contents)].concat()]);
    }
    seeds
}

pub fn operands() -> Vec<Vec<u8>> {
    let text = "# start\r\nset startmode=spd set breaktime=01:30 /* then */ set breakmode=tbl\nset eventspd=5
        set sendintvl=2 set sendintvl_scale=minute set skip_sqlcode=-803,22p02 set cmtintvl=9 set prg_eventno=9";
    vec![text.into()]
}

pub fn definitions() -> Vec<Vec<u8>> {
    let text = r#"[link.a]
        source = "postgres://me:p%40ss@[::1]:5433,two/shop?sslmode=require&options=-c%20a=b"
        target = "host=/run dbname='a \\'b' user=${USER}"
        tables = ['public.*', 'sales."Or""ders"']
        queue = { limit = "50GiB", retain = "1h" }
        table = [{ from = "public.t?", to = "x_*.*", mode = "merge", constants = { shard = 1 }, where = "(a > ')')" }]
        import = { on_event = { 1 = "sync" }, skip_sqlstates = ["23505"] }
        [group.g]
        links = ["a"]
        global_id = '^(.*)-\d+$'
        sync_interval = "1s""#;
    vec![text.into()]
}

pub fn routines() -> Vec<Vec<u8>> {
    let change = r#"{"op": "update", "table": "t", "old": {"id": 1}, "new": {"id": "2\n", "a": null, "b": true}}"#;
    let messages = [
        format!(r#"{{"call": "edit", "protocol": 1, "changes": [{change}]}}"#),
        format!(r#"{{"results": [null, [], [null, {change}]], "error": "x"}}"#),
    ];
    messages.map(String::into_bytes).into()
}
