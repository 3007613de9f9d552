import torch
import transformers
from digest import show

torch.manual_seed(0)
torch.backends.cuda.enable_cudnn_sdp(False)
config = transformers.LlamaConfig(
    vocab_size=8192,
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=8,
    eos_token_id=None,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to("cuda")
prompt = torch.randint(8192, (2, 256)).to("cuda")
options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
result = model.generate(prompt, **options)
show(result.sequences, *result.logits)
