//! JSON schemas and tool calls as grammars, which llguidance compiles.

use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use crate::Tokenizer;
use crate::reply::{CALL_END, CALL_START};

/// All the schemas of one grammar, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// Compiling recurses through each `$ref`, and schemas of that size can chain thousands.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Between two parts of a JSON text. Without a bound, a model that is denied its word can write spaces for ever.
const WHITESPACE: &str = r" |\n[ \t]{0,24}";

/// What a reply must be, for [`Settings::grammar`](crate::Settings::grammar). It belongs to one tokenizer.
#[derive(Clone)]
pub struct Grammar {
    matcher: Arc<Mutex<Matcher>>,
    follows_reasoning: bool,
}

/// The forms that an answer may take.
#[derive(Default)]
pub(crate) struct Shape {
    pub schema: Option<Value>,
    pub calls: Option<Calls>,
    pub follows_reasoning: bool,
}

/// The tool calls that an answer may have.
pub(crate) struct Calls {
    /// Each function's name, and the schema of its arguments.
    pub functions: Vec<(String, Value)>,
    pub are_required: bool,
    pub may_be_several: bool,
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grammar").field("follows_reasoning", &self.follows_reasoning).finish_non_exhaustive()
    }
}

impl Grammar {
    /// An answer that is JSON valid under `schema`. A model that reasons may do so first.
    ///
    /// A keyword that cannot be enforced is refused by name.
    pub fn json(tokenizer: &Tokenizer, schema: Value) -> Result<Self> {
        Self::new(tokenizer, Shape { schema: Some(schema), calls: None, follows_reasoning: true })
    }

    pub(crate) fn new(tokenizer: &Tokenizer, shape: Shape) -> Result<Self> {
        let follows_reasoning = shape.follows_reasoning;
        let grammar = shape.grammar()?;
        let compile = || {
            let mut matcher = Matcher::new(tokenizer.compiler()?.0.create_parser(grammar));
            match matcher.compute_mask() {
                Ok(_) => Ok(matcher),
                Err(cause) => Err(Error::input(format!("the schema cannot be enforced: {cause}"))),
            }
        };
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(Error::failed)?.join().map_err(|_| Error::failed("compiling the schema failed"))?
        })?;
        Ok(Self { matcher: Arc::new(Mutex::new(matcher)), follows_reasoning })
    }

    pub(super) fn follows_reasoning(&self) -> bool {
        self.follows_reasoning
    }

    /// One reply's own.
    pub(super) fn matcher(&self) -> Matcher {
        self.matcher.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()
    }
}

impl Shape {
    /// Lark rules around the schemas. A name enters them only as a JSON string, which is also Lark's.
    fn grammar(self) -> Result<TopLevelGrammar> {
        let mut schemas = Vec::new();
        let mut refer_to = |schema: Value| {
            schemas.push(schema);
            format!("@schema{}", schemas.len() - 1)
        };
        // Templates put a blank line after the reasoning.
        let gap = if self.follows_reasoning { "GAP? " } else { "" };
        let mut rules = vec![r"GAP: /\n\n?/".to_owned(), r"TEXT: /(.|\n)*/".to_owned()];
        let mut answers = Vec::from_iter(self.schema.map(|schema| format!("{gap}{}", refer_to(schema))));
        if let Some(Calls { functions, are_required, may_be_several }) = self.calls {
            let mut bodies = Vec::new();
            for (name, arguments) in functions {
                let head = format!("\n{{\"name\": {}, \"arguments\": ", json!(name));
                bodies.push(format!("{} {}", json!(head), refer_to(arguments)));
            }
            let start = json!(CALL_START);
            rules.push(format!("call: ({}) {}", bodies.join(" | "), json!(format!("}}\n{CALL_END}"))));
            rules.push(format!(
                "calls: call{}",
                if may_be_several { format!(r#" ("\n" {start} call)*"#) } else { "".into() }
            ));
            if are_required {
                answers = vec![format!("{gap}{start} calls")];
            } else if answers.is_empty() {
                rules.push(format!("text_before_calls[lazy]: TEXT {start}"));
                answers = vec!["TEXT".into(), "text_before_calls calls".into()];
            } else {
                answers.push(format!("{gap}{start} calls"));
            }
        }
        let lark = format!("start: {}\n{}\n", answers.join(" | "), rules.join("\n"));

        let bytes: usize = schemas.iter().map(|schema| schema.to_string().len()).sum();
        if bytes > MAX_SCHEMA_BYTES {
            return Err(Error::input(format!("the schemas have {bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}")));
        }
        let mut grammars = vec![GrammarWithLexer::from_lark(lark)];
        for (index, mut schema) in schemas.into_iter().enumerate() {
            let fields = schema.as_object_mut().ok_or_else(|| Error::input("a schema must be a JSON object"))?;
            if fields.insert("x-guidance".into(), json!({ "whitespace_pattern": WHITESPACE })).is_some() {
                return Err(Error::input(r#"a schema's "x-guidance" is not supported"#).advise("Remove it"));
            }
            grammars.push(GrammarWithLexer {
                name: Some(format!("schema{index}")),
                ..GrammarWithLexer::from_json_schema(schema)
            });
        }
        Ok(TopLevelGrammar { grammars, max_tokens: None })
    }
}

/// A vocabulary as llguidance searches it.
pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        // A special token has no bytes, and so no grammar allows it.
        let mut words = vec![Vec::new(); tokenizer.vocab_size()];
        for (id, bytes) in (0..).zip(&mut words) {
            tokenizer.append_bytes(id, bytes);
        }
        let own_end = words.len() as u32;
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
        let trie = TokTrie::from(&TokRxInfo::new(own_end + 1, own_end), &words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(Error::failed)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }
}
