defmodule Rexla.DiskCache do
  @moduledoc false
  # Where a GPU's machine code is kept between runs, and how much of it. See docs/internals/cuda.md.
  # The environment overrides the configuration, since it is set later and by whoever runs the VM.

  alias Rexla.{Config, Options}

  @default_bytes 512 * 1024 ** 2

  @doc "The folder and its bound in bytes, or `nil` for no cache."
  @spec settings!() :: {String.t(), pos_integer()} | nil
  def settings! do
    {folder, bytes} = {folder!(), bytes!()}
    if folder && bytes > 0, do: {Path.expand(folder), bytes}
  end

  defp folder! do
    case Config.variable("REXLA_DISK_CACHE") do
      nil -> folder!(Application.get_env(:rexla, :disk_cache, true))
      text when text in ~w(off false 0) -> nil
      text when text in ~w(on true 1) -> folder!(true)
      path -> path
    end
  end

  defp folder!(true), do: users_folder()
  defp folder!(false), do: nil
  defp folder!(path) when is_binary(path) and path != "", do: path
  defp folder!(other), do: Options.refuse!(other, :disk_cache, "true, false or a folder's path")

  defp users_folder do
    Path.join(:filename.basedir(:user_cache, "rexla"), "cuda")
  rescue
    # A service may have no home.
    MatchError -> nil
  end

  defp bytes! do
    case Config.variable("REXLA_DISK_CACHE_BYTES") do
      nil -> bytes!(Application.get_env(:rexla, :disk_cache_bytes, @default_bytes))
      text -> parse_bytes!(text)
    end
  end

  defp bytes!(bytes) when is_integer(bytes) and bytes >= 0, do: min(bytes, 2 ** 62)
  defp bytes!(other), do: Options.refuse!(other, :disk_cache_bytes, "an integer from 0 up")

  defp parse_bytes!(text) do
    case Integer.parse(text) do
      {bytes, ""} when bytes >= 0 -> bytes!(bytes)
      _ -> raise ArgumentError, "REXLA_DISK_CACHE_BYTES must be a number of bytes, got: #{text}"
    end
  end
end
