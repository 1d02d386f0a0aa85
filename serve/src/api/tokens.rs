//! `/tokenize`, `/detokenize` and `/tokenizer_info`, which spare a client a tokenizer of its own.

use serde_json::{Value, json};

use super::tools::Tools;
use super::{Fields, chat, messages};
use crate::error::{ApiError, ApiResult};
use crate::http::Exchange;
use crate::limits;
use crate::model::Model;

pub(crate) fn tokenize(exchange: &mut Exchange, mut fields: Fields) -> ApiResult<Option<Value>> {
    let model = &exchange.shared.model;
    let tokens = if fields.has("messages") {
        let tools = Tools::take(&mut fields, model)?;
        let conversation = messages::conversation(&mut fields, model, &tools)?;
        fields.finish()?;
        chat::encode(model, conversation)?
    } else {
        let text: String = fields.require("prompt")?;
        let add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
        fields.finish()?;
        if text.len() > limits::TOKENIZE_BYTES {
            return Err(ApiError::field("prompt", format_args!("the limit is {} bytes", limits::TOKENIZE_BYTES)));
        }
        if add_special_tokens { model.tokenizer().encode(&text)? } else { model.tokenizer().encode_bare(&text)? }
    };
    Ok(Some(json!({"count": tokens.len(), "max_model_len": model.positions, "tokens": tokens})))
}

pub(crate) fn detokenize(exchange: &mut Exchange, mut fields: Fields) -> ApiResult<Option<Value>> {
    let (model, tokens): (_, Vec<u32>) = (&exchange.shared.model, fields.require("tokens")?);
    fields.finish()?;
    model.check_ids("tokens", tokens.iter().copied())?;
    Ok(Some(json!({"prompt": model.tokenizer().decode_all(&tokens)?})))
}

/// The special tokens are those that the chat template gets, or for a model without one those of its config.
pub(crate) fn tokenizer_info(model: &Model) -> Value {
    let template = model.template().ok();
    let configured = |name: &str| {
        let ids = &model.checkpoint.config().to_value()[format!("{name}_id")];
        let id = ids.get(0).unwrap_or(ids).as_u64()?.try_into().ok()?;
        model.tokenizer().decode_all(&[id]).ok()
    };
    let token = |name| template.map_or_else(|| configured(name), |it| it.special_token(name).map(str::to_owned));
    json!({
        "bos_token": token("bos_token"), "eos_token": token("eos_token").or_else(|| configured("eos_token")),
        "pad_token": token("pad_token"), "chat_template": template.map(|template| template.source()),
    })
}
