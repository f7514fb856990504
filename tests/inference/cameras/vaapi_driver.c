/* A VAAPI driver with no GPU. It takes H.264 Main only, and answers each picture with the next NV12 frame of the file
 * $VAAPI_FRAMES. Preloaded, it also makes any character device pass for a render node of amdgpu. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <va/va_backend.h>
#include <xf86drm.h>

#define WIDTH 320
#define HEIGHT 192
#define BYTES (WIDTH * HEIGHT * 3 / 2)
#define IMAGE 1

typedef VADriverContextP Context;
static unsigned char image[BYTES];
static int frame_in[256], surfaces, pictures;

int drmGetNodeTypeFromFd(int fd) { return DRM_NODE_RENDER; }

drmVersionPtr drmGetVersion(int fd) {
    drmVersionPtr version = calloc(1, sizeof *version);
    version->name = strdup("amdgpu");
    version->name_len = strlen(version->name);
    return version;
}

static VAStatus succeed(void) { return VA_STATUS_SUCCESS; }
static VAStatus refuse(void) { return VA_STATUS_ERROR_UNIMPLEMENTED; }

static VAStatus profiles(Context c, VAProfile *list, int *count) {
    list[0] = VAProfileH264Main;
    *count = 1;
    return 0;
}

static VAStatus config(Context c, VAProfile profile, VAEntrypoint e, VAConfigAttrib *a, int n, VAConfigID *id) {
    *id = 1;
    return profile == VAProfileH264Main ? 0 : VA_STATUS_ERROR_UNSUPPORTED_PROFILE;
}

static VAStatus formats(Context c, VAImageFormat *list, int *count) {
    list[0] = (VAImageFormat){VA_FOURCC_NV12, VA_LSB_FIRST, 12};
    *count = 1;
    return 0;
}

static VAStatus attributes(Context c, VAConfigID id, VASurfaceAttrib *list, unsigned *count) {
    if (list) list[0] = (VASurfaceAttrib){VASurfaceAttribPixelFormat, 3, {VAGenericValueTypeInteger, {VA_FOURCC_NV12}}};
    *count = 1;
    return 0;
}

static VAStatus new_surfaces(Context c, unsigned format, unsigned width, unsigned height, VASurfaceID *ids,
                             unsigned count, VASurfaceAttrib *a, unsigned n) {
    for (unsigned i = 0; i < count; i++) ids[i] = surfaces++ % 256;
    return width == WIDTH && height == HEIGHT ? 0 : VA_STATUS_ERROR_RESOLUTION_NOT_SUPPORTED;
}

static VAStatus new_context(Context c, VAConfigID config, int w, int h, int f, VASurfaceID *s, int n, VAContextID *id) {
    *id = 1;
    pictures = 0;
    return 0;
}

static VAStatus new_buffer(Context c, VAContextID x, VABufferType t, unsigned s, unsigned n, void *d, VABufferID *id) {
    *id = IMAGE + 1;
    return 0;
}

static VAStatus begin_picture(Context c, VAContextID context, VASurfaceID surface) {
    frame_in[surface] = pictures++;
    return 0;
}

static VAStatus new_image(Context c, VAImageFormat *format, int width, int height, VAImage *made) {
    *made = (VAImage){IMAGE, *format, IMAGE, WIDTH, HEIGHT, BYTES, 2, {WIDTH, WIDTH}, {0, WIDTH * HEIGHT}};
    return 0;
}

static VAStatus get_image(Context c, VASurfaceID surface, int x, int y, unsigned w, unsigned h, VAImageID id) {
    FILE *file = fopen(getenv("VAAPI_FRAMES"), "rb");
    if (!file) abort();
    fseek(file, (long)frame_in[surface] * BYTES, SEEK_SET);
    size_t found = fread(image, BYTES, 1, file);
    fclose(file);
    return found ? 0 : VA_STATUS_ERROR_DECODING_ERROR;
}

static VAStatus map_buffer(Context c, VABufferID id, void **data) {
    *data = image;
    return id == IMAGE ? 0 : VA_STATUS_ERROR_INVALID_BUFFER;
}

VAStatus __vaDriverInit_1_0(Context c) {
    struct VADriverVTable *table = c->vtable;
    for (void **entry = (void **)table; entry < (void **)&table->vaQuerySurfaceAttributes; entry++) *entry = succeed;
    c->max_profiles = c->max_entrypoints = c->max_attributes = c->max_image_formats = c->max_subpic_formats = 1;
    c->str_vendor = "Edgeward's test driver";
    table->vaQueryConfigProfiles = profiles;
    table->vaCreateConfig = config;
    table->vaQueryImageFormats = formats;
    table->vaQuerySurfaceAttributes = attributes;
    table->vaCreateSurfaces2 = new_surfaces;
    table->vaCreateContext = new_context;
    table->vaCreateBuffer = new_buffer;
    table->vaBeginPicture = begin_picture;
    table->vaDeriveImage = (void *)refuse;
    table->vaCreateImage = new_image;
    table->vaGetImage = get_image;
    table->vaMapBuffer = map_buffer;
    return 0;
}
