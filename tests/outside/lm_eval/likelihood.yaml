include: common.yaml.inc
task: capitals_likelihood
output_type: loglikelihood
doc_to_text: "The capital of {{country}} is"
doc_to_target: " {{capital}}"
metric_list: [{metric: perplexity}, {metric: acc}]
