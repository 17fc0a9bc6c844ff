defprotocol Rexla.CustomCall do
  @moduledoc """
  Runs your own kernel in place of the default body of an `Nx.block/4`. Implement it for the block's struct.

      defimpl Rexla.CustomCall, for: MyApp.Scale do
        def call(%{factor: factor}, _out, [%{type: {:f, 32}} = x], %{platform: :cuda}) do
          {:ok,
           %Rexla.CustomCall.Spec{
             ptx: {:file, Application.app_dir(:my_app, "priv/scale.ptx")},
             entry: "scale",
             grid: div(Nx.size(x) + 255, 256),
             block: 256,
             parameters: [s32: Nx.size(x), f32: factor]
           }}
        end

        def call(_block, _out, _args, _client), do: :skip
      end

  **Native code can crash the VM.** [Custom kernels](custom-kernels.md) is the guide.
  """

  @fallback_to_any true

  @doc """
  Names the code for a block on `client`, or returns `:skip` to run the block's default body.

  It is called while a function is compiled. `args` are the block's tensors, and `out` is its result or
  the tuple of its results. Only their types, shapes and names are known.
  """
  @spec call(t(), term(), [term()], Rexla.Client.t()) :: :skip | {:ok, Rexla.CustomCall.Spec.t()}
  def call(block, out, args, client)
end

defimpl Rexla.CustomCall, for: Any do
  @spec call(term(), term(), [term()], Rexla.Client.t()) :: :skip
  def call(_block, _out, _args, _client), do: :skip
end
