// Which chart shows each metric of metrics.jsonl, and which samples lie behind its values.

// In each pattern, the first group that matches names the curve.
export const HEADLINE = [
  ["Reward", /^reward\/(.*)$/],
  ["Evaluation", /^eval\/(?!failed$)([^/]*)$/],
];
export const MEANS = [
  ["Reward", /^reward\/(mean)$/],
  ["Evaluation", /^eval\/(mean)$/],
];
export const USUAL = [
  ["Shadow rewards", /^shadow\/(.*)\/mean$/],
  ["Reward by data source", /^source\/(.*)\/reward\/mean$/],
  ["Evaluation by data source", /^eval\/source\/(.*)\/mean$/],
  ["Groups by data source", /^source\/(.*?)(?<!\/reward)\/groups$/],
  ["Seconds a step", /^time\/(step|wait|update|publish)$/],
  ["Response tokens", /^response\/(tokens|max_tokens)$/],
  ["Shares", /^(?:groups\/(without_signal)_share|response\/(truncated|crashed)|(clip_fraction))$/],
  ["Entropy", /^(entropy)$/],
  ["Gradient norm", /^(grad_norm)$/],
  ["Gap to the sampler, and KL", /^(log_prob_gap|kl)$/],
  ["Staleness", /^staleness\/(.*)$/],
  ["Samples without a reward", /^(?:samples\/(failed|skipped)|(shadow\/.*\/failed))$/],
  ["Metrics of the rewards", /^metrics\/(.*)$/],
];

const byReward = (name) => ({ sort: name === "mean" ? "reward" : `reward/${name}` });

// An evaluation's keys are looked up without their prefix. The first pattern that matches counts.
const TRAINING_FILTERS = [
  [/^reward\/(.*)$/, byReward],
  [/^source\/(.*)\/reward\/(.*)$/, (source, name) => ({ source, ...byReward(name) })],
  [/^source\/(.*)\/groups$/, (source) => ({ source })],
  [/^samples\/(failed|skipped)$/, (outcome) => ({ outcome })],
  [/^failures\//, () => ({ outcome: "failed" })],
  [/^groups\/(with|without)_signal/, (word) => ({ differ: word === "with" })],
  [/^groups\/dropped$/, () => ({ dropped: true })],
  [/^staleness\//, () => ({ sort: "staleness" })],
  [/^shadow\/(.*)\/failed$/, (pool) => ({ pool, shadow_outcome: "failed" })],
  [/^shadow\/(.*)\/mean$/, (pool) => ({ pool, sort: "shadow" })],
];
const EVALUATION_FILTERS = [
  [/^(?:source\/(.*)\/)?failed$/, (source) => ({ source, outcome: "failed" })],
  [/^(?:source\/(.*)\/)?pass@\d+$/, (source) => ({ source, sort: "reward" })],
  [/^(?:source\/(.*?)\/)?([^/]*)(?:\/pass@\d+)?$/, (source, name) => ({ source, ...byReward(name) })],
];
const SHARED_FILTERS = [
  [/^(metrics\/.*)$/, (sort) => ({ sort })],
  [/^response\/truncated$/, () => ({ stop: "length" })],
  [/^response\/crashed$/, () => ({ outcome: "crashed" })],
  [/^response\//, () => ({ sort: "tokens" })],
];

// Returns the parameters of the list of the samples from which a metric was computed at one step.
export function samplesBehind(key, step) {
  const isEvaluation = key.startsWith("eval/"),
    name = isEvaluation ? key.slice("eval/".length) : key;
  const filters = [...SHARED_FILTERS, ...(isEvaluation ? EVALUATION_FILTERS : TRAINING_FILTERS)];
  const [pattern, filter] = filters.find(([each]) => each.test(name)) ?? [/^/, () => ({})];
  return { batch: `${isEvaluation ? "eval" : "train"}-${step}`, ...filter(...name.match(pattern).slice(1)) };
}
