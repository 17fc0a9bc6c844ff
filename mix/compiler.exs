defmodule Mix.Tasks.Compile.RexlaNif do
  @moduledoc false
  # Puts the native library in the application's `priv`: a prebuilt one if it fits, else cargo's.
  #
  # This and its helpers lie outside `lib`, as they run before that is compiled. The manifest holds
  # all that decides the library, so a fresh build never starts cargo.

  use Mix.Task.Compiler

  alias Rexla.Build.{Cargo, Prebuilt, Sources}

  @impl true
  def run(args) do
    digest = Sources.digest()
    stamp = Enum.join([digest, from_source?(), System.get_env("RUSTFLAGS")], "\n")

    if "--force" not in args and File.exists?(library()) and File.read(manifest()) == {:ok, stamp} do
      {:noop, []}
    else
      install(obtain(digest))
      File.mkdir_p!(Path.dirname(manifest()))
      File.write!(manifest(), stamp)
      {:ok, []}
    end
  end

  @impl true
  def manifests, do: [manifest()]

  @impl true
  def clean, do: Enum.each([library(), manifest()], &File.rm/1)

  defp manifest, do: Path.join(Mix.Project.manifest_path(), "compile.rexla_nif")

  # The VM looks for `.so` on macOS too.
  defp library do
    extension = if match?({:win32, _}, :os.type()), do: "dll", else: "so"
    Path.join(Mix.Project.app_path(), "priv/librexla_nif.#{extension}")
  end

  defp from_source? do
    case System.get_env("REXLA_BUILD", "") do
      on when on in ["1", "true"] -> true
      off when off in ["", "0", "false"] -> false
      other -> Mix.raise("REXLA_BUILD must be 1, true, 0 or false, got: #{inspect(other)}")
    end
  end

  defp obtain(digest) do
    case if(from_source?(), do: {:error, "REXLA_BUILD is set"}, else: Prebuilt.find(digest)) do
      {:ok, path} ->
        Mix.shell().info("Using Rexla's #{path}")
        path

      {:error, reason} ->
        build(reason)
    end
  end

  defp build(reason) do
    Mix.shell().info(
      "Building Rexla's native library, as #{reason}. A first build takes minutes."
    )

    case Cargo.build() do
      {:ok, path} ->
        path

      {:error, problem} ->
        Mix.raise("Rexla's native library must be built from source, as #{reason}.\n#{problem}")
    end
  end

  # A running VM has the old file mapped, so it is replaced by a rename and never written over.
  defp install(built) do
    temporary = "#{library()}.#{System.pid()}"
    File.mkdir_p!(Path.dirname(temporary))
    File.cp!(built, temporary)
    File.rename!(temporary, library())
  end
end
