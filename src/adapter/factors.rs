//! Turns the tensors of one adapted module into targets, one function for each method.

use std::sync::Arc;

use super::keys::{self, Group, LORA_BIAS};
use super::matrix::Matrix;
use super::scale::Scaling;
use super::settings::{FILE, Settings};
use super::site::Site;
use super::update::{Axis, Change, Experts, Frame, Pair, Presence, Side, Target, Update};
use super::{Dialect, Method};
use crate::error::{Result, bail, ensure, error};
use crate::format::header::Stored;
use crate::names;

/// One module's tensors. Each is taken once, so what remains at the end is unaccounted for.
pub struct Module<'a> {
    pub path: &'a str,
    pub tensors: Group,
    pub site: Site,
    pub settings: &'a Settings,
    pub scaling: &'a Scaling<'a>,
}

impl Module<'_> {
    pub fn read(mut self) -> Result<(Dialect, Method, Vec<Target>)> {
        let path = self.path;
        let all_keys = self.keys();
        let dialects: Vec<_> = self.tensors.keys().map(|role| keys::dialect_of(role)).collect();
        ensure!(
            dialects.iter().all(|dialect| *dialect == dialects[0]),
            InvalidAdapter,
            "{all_keys} mix PEFT's and mlx-lm's forms, whose factors are transposes of each other; save the adapter again with one tool"
        );
        let method = self.method();
        if let Some(stated) = self.settings.method {
            // Trained tokens come beside another method.
            ensure!(
                stated == method || method == Method::Tokens,
                InvalidAdapter,
                "{path} has the tensors of {method} ({all_keys}), but {FILE} describes {stated}; use the config that was saved with these weights"
            );
        }
        let parameter =
            if let Site::Parameter(name) = &self.site { Some(name.clone()) } else { None };
        if parameter.is_none() && method != Method::Tokens {
            self.settings.selection.check(self.configured_path())?;
        }
        let targets = match method {
            Method::Ia3 => self.ia3()?,
            Method::LoHa => vec![self.loha()?],
            Method::LoKr => vec![self.lokr()?],
            Method::Tokens => vec![self.tokens()?],
            _ if dialects[0] == Dialect::MlxLm => vec![self.mlx_lora()?],
            _ => match parameter {
                Some(parameter) => vec![self.peft_parameter(parameter)?],
                None => self.peft_lora()?,
            },
        };
        ensure!(
            self.tensors.is_empty(),
            InvalidAdapter,
            "{} cannot be part of the {method} of {path}; save the adapter again",
            self.keys()
        );
        Ok((dialects[0], method, targets))
    }

    /// The path that the config's lists and patterns are matched against.
    fn configured_path(&self) -> &str {
        if matches!(self.site, Site::AttentionOutput) {
            names::parent(self.path)
        } else {
            self.path
        }
    }

    fn keys(&self) -> String {
        self.tensors.values().map(|tensor| tensor.name.as_str()).collect::<Vec<_>>().join(" and ")
    }

    fn method(&self) -> Method {
        let has = |start: &str| self.tensors.keys().any(|role| role.starts_with(start));
        let marks = [
            ("ia3", Method::Ia3),
            ("hada", Method::LoHa),
            ("lokr", Method::LoKr),
            ("trainable_tokens", Method::Tokens),
            ("lora_magnitude", Method::Dora),
            ("m", Method::Dora),
        ];
        marks.into_iter().find(|(start, _)| has(start)).map_or(Method::Lora, |(_, method)| method)
    }

    fn take<const N: usize>(&mut self, roles: [&str; N]) -> Result<[Arc<Stored>; N]> {
        if let Some(missing) = roles.iter().find(|role| !self.tensors.contains_key(**role)) {
            let found = if self.tensors.is_empty() { "other factors".into() } else { self.keys() };
            bail!(
                InvalidAdapter,
                "{} has {found}, but no {missing}; save the adapter again",
                self.path
            );
        }
        Ok(roles.map(|role| self.tensors.remove(role).expect("checked above")))
    }

    fn pair(&self, b: Matrix, a: Matrix) -> Result<Pair> {
        ensure!(
            b.cols == a.rows,
            InvalidAdapter,
            "{} has rank {} and {} has rank {}; save the adapter again",
            a.key(),
            a.rows,
            b.key(),
            b.cols
        );
        Ok(Pair::new(b, a))
    }

    fn target(&self, update: Update, frame: Frame) -> Result<Target> {
        let rank = match update.rank() {
            Some(rank) => Some(rank),
            None => self.scaling.stated_rank(self.path)?,
        };
        let rank = rank.ok_or_else(|| {
            error!(InvalidAdapter, "the scale of {} depends on r, and {FILE} gives none", self.path)
        })?;
        let scale = self.scaling.scale(self.configured_path(), rank)?;
        let mut target = Target::weight(self.path, Change::Update(update, frame), scale);
        match self.site {
            Site::AttentionInput => target.parameter = "in_proj_weight".into(),
            Site::AttentionOutput if self.settings.doubles_attention_output => target.scale *= 2.0,
            _ => {}
        }
        Ok(target)
    }

    /// LoRA, or DoRA if there are magnitudes under this role.
    fn low_rank(&mut self, pair: Pair, role: &str, axis: Axis) -> Result<Update> {
        let Some(tensor) = self.tensors.remove(role) else { return Ok(Update::LowRank(pair)) };
        let expected = pair.shape()[usize::from(axis == Axis::In)];
        expect_shape(&tensor, tensor.count() == expected, &format!("{expected} values"))?;
        Ok(Update::Dora { pair, magnitudes: Matrix::vector(&tensor), axis })
    }

    fn peft_lora(&mut self) -> Result<Vec<Target>> {
        let is_embedding = self.tensors.keys().any(|role| role.starts_with("lora_embedding"));
        let [a, b] = self.take(if is_embedding {
            ["lora_embedding_A", "lora_embedding_B"]
        } else {
            ["lora_A", "lora_B"]
        })?;
        expect_shape(&a, a.shape.len() == 2 || (a.shape.len() > 2 && !is_embedding), "[rank, in]")?;
        expect_shape(
            &b,
            b.shape.len() == a.shape.len() && b.shape[2..].iter().all(|taps| *taps == 1),
            "[out, rank]",
        )?;
        let frame = match a.shape.len() {
            2 if is_embedding => Frame::Embedding,
            2 => Frame::Linear,
            _ => Frame::Convolution(a.shape[1..].into()),
        };
        let pair = self.pair(Matrix::of(&b), Matrix::of(&a))?;
        let update = self.low_rank(pair, "lora_magnitude_vector", Axis::Out)?;
        let mut targets = vec![self.target(update, frame)?];

        let bias = self.tensors.remove(LORA_BIAS);
        if let Some(stated) =
            self.settings.has_lora_bias.filter(|stated| *stated != bias.is_some() && !is_embedding)
        {
            let has = if stated { "has no" } else { "has" };
            bail!(
                InvalidAdapter,
                "{} {has} {LORA_BIAS}, but lora_bias in {FILE} is {stated}; use the config that was saved with these weights",
                self.path
            );
        }
        if let Some(bias) = bias {
            expect_shape(&bias, bias.shape == b.shape[..1], "[out]")?;
            let change = Change::Update(Update::Add(Matrix::vector(&bias)), Frame::Stored);
            targets.push(Target {
                parameter: "bias".into(),
                ..Target::weight(self.path, change, targets[0].scale)
            });
        }
        Ok(targets)
    }

    /// A matrix in its stored orientation, or a stack of experts if the rank is a multiple of `r`.
    fn peft_parameter(&mut self, parameter: String) -> Result<Target> {
        let path = names::join(self.path, &parameter);
        let [a, b] = self.take(["lora_A", "lora_B"])?;
        expect_shape(&a, a.shape.len() == 2, "[rank, in]")?;
        expect_shape(&b, b.shape.len() == 2, "[out, rank]")?;
        let pair = self.pair(Matrix::of(&b), Matrix::of(&a))?;
        let rank = self
            .scaling
            .stated_rank(&path)?
            .filter(|rank| pair.rank() % rank == 0)
            .unwrap_or(pair.rank());
        let change = match pair.rank() / rank {
            1 => Change::Update(Update::LowRank(pair), Frame::Stored),
            count => Change::Experts(Experts { count, a: pair.a, b: pair.b, is_interleaved: true }),
        };
        Ok(Target {
            parameter,
            ..Target::weight(self.path, change, self.scaling.scale(&path, rank)?)
        })
    }

    fn mlx_lora(&mut self) -> Result<Target> {
        let [a, b] = self.take(["lora_a", "lora_b"])?;
        if let [count, _, rank] = b.shape[..] {
            // Older versions stored the first two axes of `a` as one.
            let fits = matches!(a.shape[..], [n, r, _] if (n, r) == (count, rank))
                || matches!(a.shape[..], [rows, _] if rows == count * rank);
            expect_shape(&a, fits, &format!("[{count}, {rank}, in]"))?;
            let (a, b) =
                (Matrix::with_cols(&a, a.count() / count / rank), Matrix::with_cols(&b, rank));
            let experts = Experts { count, a, b, is_interleaved: false };
            return Ok(Target::weight(
                self.path,
                Change::Experts(experts),
                self.scaling.scale(self.path, rank)?,
            ));
        }
        expect_shape(&a, a.shape.len() == 2, "[in, rank]")?;
        expect_shape(&b, b.shape.len() == 2, "[rank, out]")?;
        let pair = self.pair(Matrix::of(&b).t(), Matrix::of(&a).t())?;
        // mlx-lm normalises stored rows, which for a table are its inputs.
        let (frame, axis) = if names::is_embedding(self.path) {
            (Frame::Embedding, Axis::In)
        } else {
            (Frame::Linear, Axis::Out)
        };
        let update = self.low_rank(pair, "m", axis)?;
        self.target(update, frame)
    }

    fn ia3(&mut self) -> Result<Vec<Target>> {
        let [gains] = self.take(["ia3_l"])?;
        let count = gains.count();
        let stated = self
            .settings
            .feedforward
            .as_ref()
            .map(|modules| modules.matches_loosely(self.path))
            .transpose()?;
        let scales_inputs = match gains.shape[..] {
            [1, cols] if cols > 1 => true,
            [rows, 1] if rows > 1 => false,
            // A convolution's gains have one shape for both sides.
            [1, channels, ..] if channels == count && self.settings.method.is_some() => {
                stated.unwrap_or(false)
            }
            _ => {
                return Err(wrong_shape(&gains, "[out, 1] or [1, in], or to come with its config"));
            }
        };
        let target = |axis, frame| {
            Target::weight(
                self.path,
                Change::Update(Update::Gain { values: Matrix::vector(&gains), axis }, frame),
                1.0,
            )
        };
        if scales_inputs {
            return Ok(vec![target(Axis::In, Frame::Flat)]);
        }
        // A bias is one row, so its entries lie along the second axis.
        let bias = Target {
            parameter: "bias".into(),
            presence: Presence::Optional,
            ..target(Axis::In, Frame::Stored)
        };
        Ok(vec![target(Axis::Out, Frame::Flat), bias])
    }

    /// A LyCORIS pair. With a core, its first factor is stored transposed.
    fn lycoris_pair(&mut self, roles: [&str; 2], core: &str) -> Result<Pair> {
        let [b, a] = self.take(roles)?;
        expect_shape(&b, b.shape.len() == 2, "a matrix")?;
        expect_shape(&a, a.shape.len() == 2, "a matrix")?;
        let Some(core) = self.tensors.remove(core) else {
            return self.pair(Matrix::of(&b), Matrix::of(&a));
        };
        let pair = self.pair(Matrix::of(&b).t(), Matrix::of(&a))?;
        expect_shape(&core, core.shape.starts_with(&[pair.rank(); 2]), "[rank, rank, ...]")?;
        Ok(Pair { core: Some(Matrix::of(&core)), ..pair })
    }

    fn loha(&mut self) -> Result<Target> {
        let one = self.lycoris_pair(["hada_w1_a", "hada_w1_b"], "hada_t1")?;
        let two = self.lycoris_pair(["hada_w2_a", "hada_w2_b"], "hada_t2")?;
        ensure!(
            one.shape() == two.shape() && one.rank() == two.rank(),
            InvalidAdapter,
            "the two products of {} are {:?} of rank {} and {:?} of rank {}; save the adapter again",
            self.path,
            one.shape(),
            one.rank(),
            two.shape(),
            two.rank()
        );
        self.target(Update::Hadamard(one, two), Frame::Flat)
    }

    fn lokr(&mut self) -> Result<Target> {
        let taps = self
            .tensors
            .get("lokr_w2")
            .filter(|whole| whole.shape.len() == 3)
            .map(|whole| whole.shape[2]);
        let mut side = |whole: &str, roles, core| match self.tensors.remove(whole) {
            Some(tensor) => expect_shape(&tensor, tensor.shape.len() >= 2, "a matrix")
                .map(|()| Side::Whole(Matrix::of(&tensor))),
            None => self.lycoris_pair(roles, core).map(Side::Factored),
        };
        let outer = side("lokr_w1", ["lokr_w1_a", "lokr_w1_b"], "")?;
        let inner = side("lokr_w2", ["lokr_w2_a", "lokr_w2_b"], "lokr_t2")?;
        // For a whole one-dimensional kernel, PEFT lines `w1` up with the last two axes of `w2`, and
        // trains with the product that this gives: one in which the sides have changed places.
        let update = match taps {
            Some(taps) => Update::Kronecker(inner, outer, taps),
            None => Update::Kronecker(outer, inner, 1),
        };
        self.target(update, Frame::Flat)
    }

    fn tokens(&mut self) -> Result<Target> {
        let [values] = self.take(["trainable_tokens_delta"])?;
        let lists = &self.settings.tokens;
        let own = lists
            .iter()
            .find(|(ending, _)| ending.is_empty() || self.path.ends_with(ending.as_str()));
        // A tied head shares the embedding's tokens.
        let shared = || {
            lists
                .iter()
                .find(|(ending, _)| names::is_head(self.path) && names::is_token_embedding(ending))
        };
        let Some((_, indices)) = own.or_else(shared) else {
            bail!(
                InvalidAdapter,
                "{} replaces rows, but {FILE} does not say which in trainable_token_indices",
                values.name
            );
        };
        expect_shape(
            &values,
            matches!(values.shape[..], [rows, _] if rows == indices.len()),
            &format!("[{}, width]", indices.len()),
        )?;
        let distinct: std::collections::BTreeSet<_> = indices.iter().collect();
        ensure!(
            distinct.len() == indices.len(),
            InvalidAdapter,
            "trainable_token_indices names a token of {} twice",
            self.path
        );
        let update = Update::Rows { indices: indices.clone(), values: Matrix::of(&values) };
        Ok(Target::weight(self.path, Change::Update(update, Frame::Stored), 1.0))
    }
}

fn wrong_shape(tensor: &Stored, expected: &str) -> crate::Error {
    error!(
        InvalidAdapter,
        "{} has the shape {:?}, and needs {expected}; save the adapter again",
        tensor.name,
        tensor.shape
    )
}

fn expect_shape(tensor: &Stored, fits: bool, expected: &str) -> Result<()> {
    if fits { Ok(()) } else { Err(wrong_shape(tensor, expected)) }
}
