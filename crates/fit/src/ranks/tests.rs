//! `tests/cli/ranks` has ranks as processes, on the real engines.

use sconce_runtime::ErrorKind;

use super::testing::{PATIENT, free_port, join, on_threads};
use super::*;

#[test]
fn an_error_answers_whatever_the_others_ask_and_only_a_final_one_ends_the_job() {
    on_threads(3, |ranks, _| {
        let fail_on = |rank, kind| if ranks.rank() == rank { Err(Error::new(kind, "no room")) } else { Ok(()) };
        let error = ranks.together(|| fail_on(2, ErrorKind::OutOfMemory).and_then(|()| ranks.all("text".to_owned())));
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::OutOfMemory, "rank 2: no room"));
        assert_eq!(ranks.all(ranks.share(7)).unwrap(), [0..2, 2..4, 4..7]);

        // Those who would retry must not wait for a rank that has given up.
        let error = ranks.run(|| fail_on(1, ErrorKind::OutOfMemory).and_then(|()| ranks.together(|| ranks.least(1))));
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(ranks.barrier().unwrap_err().to_string(), "rank 1: no room");
        assert!(!ranks.is_cut_off());
    });
}

#[test]
fn a_rank_that_is_absent_silent_or_gone_is_named() {
    let absent = join(0, 2, free_port(), Duration::from_millis(50)).map(drop).unwrap_err();
    assert!(absent.to_string().contains("rank 1 did not join"), "{absent}");

    for (is_gone, words) in [(false, "rank 1 has not answered for 0.2 s"), (true, "rank 1 has gone")] {
        let port = free_port();
        let other = std::thread::spawn(move || join(1, 2, port, PATIENT).unwrap());
        let (mut first, other) = (join(0, 2, port, PATIENT).unwrap(), other.join().unwrap());
        first.timeout = Duration::from_millis(200);
        // So that it leaves without a word.
        other.cut_off(Error::failed("killed"));
        let (first, _other) = (Ranks::of(first), (!is_gone).then_some(other));
        let error = first.barrier().unwrap_err();
        assert!(error.to_string().contains(words) && first.is_cut_off(), "{error}");
    }
}

#[test]
fn a_rank_of_another_job_is_turned_away() {
    let port = free_port();
    let first = std::thread::spawn(move || Ranks::of(join(0, 2, port, PATIENT).unwrap()).all(0).unwrap());
    let refusal = join(1, 3, port, PATIENT).map(drop).unwrap_err();
    assert!(refusal.to_string().contains("not rank 0 of this job"), "{refusal}");
    let seen = Ranks::of(join(1, 2, port, PATIENT).unwrap()).all(1).unwrap();
    assert_eq!([seen, first.join().unwrap()], [[0, 1]; 2]);
}
