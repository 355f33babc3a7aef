// The versions of MLX that the bridge supports. The build script compiles this alone first, so that
// any other version gets one clear error.
#pragma once

#include "mlx/version.h"

#define LORAFUSE_QUOTE(text) #text
#define LORAFUSE_DOTTED(major, minor, patch) \
  LORAFUSE_QUOTE(major) "." LORAFUSE_QUOTE(minor) "." LORAFUSE_QUOTE(patch)

// The version of the headers, such as "0.32.5".
#define LORAFUSE_MLX LORAFUSE_DOTTED(MLX_VERSION_MAJOR, MLX_VERSION_MINOR, MLX_VERSION_PATCH)

// Whether the headers are those of MLX 0.minor.patch or later.
#define LORAFUSE_MLX_SINCE(minor, patch) (MLX_VERSION_NUMERIC >= 1000 * (minor) + (patch))

static_assert(LORAFUSE_MLX_SINCE(30, 0) && !LORAFUSE_MLX_SINCE(33, 0),
              "lorafuse supports MLX 0.30 to 0.32, and these are the headers of MLX " LORAFUSE_MLX);
