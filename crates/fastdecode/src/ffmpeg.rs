//! Safe handles on libavcodec and libswscale, loaded at run time. All `unsafe` code is here.
//!
//! The structs mirror the leading fields of their C namesakes, which are the same in FFmpeg 8 and
//! 9. `load` refuses any other version. Everything else is reached through named options.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::{slice, sync::OnceLock};

use libloading::Library;

const LIBAVCODEC_MAJORS: [c_uint; 2] = [62, 63];
const LOG_QUIET: c_int = -8;
const SEARCH_CHILDREN: c_int = 1;
const INPUT_PADDING: usize = 64;
const END_OF_STREAM: c_int = -i32::from_le_bytes(*b"EOF ");
const NEEDS_INPUT: c_int = if cfg!(target_os = "linux") { -11 } else { -35 };
const FLAG_CORRUPT: c_int = 1;
const FLAG_INTERLACED: c_int = 1 << 3;
const SWS_BILINEAR: i64 = 2;
/// Bytes that libswscale's vector code may touch after the last pixel it is asked for.
pub const RGB_SLACK: usize = 192;

#[repr(C)]
struct AVCodec {
    _names: [*const c_char; 2],
    kind: c_int,
    id: c_int,
}

#[repr(C)]
struct AVCodecParameters {
    kind: c_int,
    id: c_int,
    _tag: u32,
    extradata: *const u8,
    extradata_size: c_int,
}

#[repr(C)]
struct AVPacket {
    _buffer: *mut c_void,
    pts: i64,
    _dts: i64,
    data: *const u8,
    size: c_int,
}

#[repr(C)]
struct AVFrame {
    data: [*const u8; 8],
    linesize: [c_int; 8],
    _extended_data: *mut c_void,
    width: c_int,
    height: c_int,
    _nb_samples: c_int,
    format: c_int,
    picture_type: c_int,
    aspect: [c_int; 2],
    pts: i64,
    _dts_to_side_data: [c_int; 33],
    flags: c_int,
    color_range: c_int,
    primaries_and_transfer: [c_int; 2],
    colorspace: c_int,
    chroma_location: c_int,
    _timestamp_and_metadata: [i64; 2],
    decode_error_flags: c_int,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _libraries: [Library; 2],
        }

        impl Api {
            fn bind(libraries: [Library; 2]) -> Result<Self, libloading::Error> {
                let [first, second] = &libraries;
                Ok(Self {
                    // SAFETY: each signature is that of FFmpeg's header, and `_libraries` keeps the
                    // code loaded. libavutil is found as a dependency of the two.
                    $($name: unsafe {
                        *first.get(stringify!($name)).or_else(|_| second.get(stringify!($name)))?
                    },)*
                    _libraries: libraries,
                })
            }
        }
    };
}

functions! {
    av_log_set_level(c_int);
    av_opt_set_int(*mut c_void, *const c_char, i64, c_int) -> c_int;
    av_opt_get_int(*mut c_void, *const c_char, c_int, *mut i64) -> c_int;
    av_get_pix_fmt(*const c_char) -> c_int;
    av_get_pix_fmt_name(c_int) -> *const c_char;
    av_pix_fmt_get_chroma_sub_sample(c_int, *mut c_int, *mut c_int) -> c_int;
    av_frame_alloc() -> *mut AVFrame;
    av_frame_free(*mut *mut AVFrame);
    av_packet_alloc() -> *mut AVPacket;
    av_packet_free(*mut *mut AVPacket);
    avcodec_version() -> c_uint;
    avcodec_find_decoder_by_name(*const c_char) -> *const AVCodec;
    avcodec_parameters_alloc() -> *mut AVCodecParameters;
    avcodec_parameters_free(*mut *mut AVCodecParameters);
    avcodec_parameters_to_context(*mut c_void, *const AVCodecParameters) -> c_int;
    avcodec_alloc_context3(*const AVCodec) -> *mut c_void;
    avcodec_open2(*mut c_void, *const AVCodec, *mut c_void) -> c_int;
    avcodec_send_packet(*mut c_void, *const AVPacket) -> c_int;
    avcodec_receive_frame(*mut c_void, *mut AVFrame) -> c_int;
    avcodec_flush_buffers(*mut c_void);
    avcodec_free_context(*mut *mut c_void);
    sws_alloc_context() -> *mut c_void;
    sws_scale_frame(*mut c_void, *mut AVFrame, *const AVFrame) -> c_int;
    sws_freeContext(*mut c_void);
}

static API: OnceLock<Api> = OnceLock::new();

fn api() -> &'static Api {
    API.get().expect("FFmpeg is loaded before a video is read")
}

pub fn is_loaded() -> bool {
    API.get().is_some()
}

/// Loads the two libraries, which must come from one build of FFmpeg.
pub fn load(avcodec: &Path, swscale: &Path) -> Result<(), String> {
    // SAFETY: FFmpeg's libraries run no initialiser that asks anything of the caller.
    let open = |path: &Path| unsafe { Library::new(path) }.map_err(|error| format!("{error:?}"));
    let api = Api::bind([open(avcodec)?, open(swscale)?]).map_err(|error| format!("{error:?}"))?;
    // SAFETY: neither call takes a pointer.
    let major = unsafe {
        (api.av_log_set_level)(LOG_QUIET);
        (api.avcodec_version)() >> 16
    };
    if !LIBAVCODEC_MAJORS.contains(&major) {
        return Err(format!("libavcodec {major} is not one of {LIBAVCODEC_MAJORS:?}"));
    }
    API.get_or_init(|| api);
    Ok(())
}

/// The decoder rejected its input.
#[derive(Debug)]
pub struct Rejected;

/// One decoder, with the last picture that it put out.
pub struct Decoder {
    api: &'static Api,
    context: *mut c_void,
    packet: *mut AVPacket,
    frame: *mut AVFrame,
}

// SAFETY: the pointers are owned, and FFmpeg ties a context to no thread.
unsafe impl Send for Decoder {}

impl Decoder {
    pub fn open(name: &CStr, extradata: &[u8], options: &[(&CStr, i64)]) -> Result<Self, Rejected> {
        let api = api();
        let size = c_int::try_from(extradata.len()).map_err(|_| Rejected)?;
        let padded = [extradata, &[0; INPUT_PADDING]].concat();
        // SAFETY: every allocation is checked before use, and `Drop` accepts null. The parameters
        // only borrow `padded`: it is copied to the context and taken back before they are freed.
        unsafe {
            let codec = (api.avcodec_find_decoder_by_name)(name.as_ptr()).as_ref().ok_or(Rejected)?;
            let mut decoder = Self {
                api,
                context: (api.avcodec_alloc_context3)(codec),
                packet: (api.av_packet_alloc)(),
                frame: (api.av_frame_alloc)(),
            };
            if decoder.context.is_null() || decoder.packet.is_null() || decoder.frame.is_null() {
                return Err(Rejected);
            }
            let mut parameters = NonNull::new((api.avcodec_parameters_alloc)()).ok_or(Rejected)?.as_ptr();
            ((*parameters).kind, (*parameters).id) = (codec.kind, codec.id);
            if size > 0 {
                ((*parameters).extradata, (*parameters).extradata_size) = (padded.as_ptr(), size);
            }
            let copied = (api.avcodec_parameters_to_context)(decoder.context, parameters);
            (*parameters).extradata = ptr::null();
            (api.avcodec_parameters_free)(&mut parameters);
            check(copied)?;
            for &(option, value) in options {
                decoder.set(option, value)?;
            }
            check((api.avcodec_open2)(decoder.context, codec, ptr::null_mut()))?;
            Ok(decoder)
        }
    }

    pub fn set(&mut self, option: &CStr, value: i64) -> Result<(), Rejected> {
        // SAFETY: the context is live; FFmpeg checks the name and the value.
        check(unsafe { (self.api.av_opt_set_int)(self.context, option.as_ptr(), value, SEARCH_CHILDREN) })
    }

    pub fn get(&self, option: &CStr) -> Result<i64, Rejected> {
        let mut value = 0;
        // SAFETY: as in `set`.
        check(unsafe { (self.api.av_opt_get_int)(self.context, option.as_ptr(), 0, &mut value) })?;
        Ok(value)
    }

    /// Feeds one packet; its picture will carry `label`. An empty packet ends the stream.
    pub fn send(&mut self, data: &[u8], label: i64) -> Result<(), Rejected> {
        let size = c_int::try_from(data.len()).map_err(|_| Rejected)?;
        let data = if size == 0 { ptr::null() } else { data.as_ptr() };
        // SAFETY: the packet owns no buffer, so FFmpeg makes a padded copy of `data` in this call.
        check(unsafe {
            ((*self.packet).data, (*self.packet).size, (*self.packet).pts) = (data, size, label);
            (self.api.avcodec_send_packet)(self.context, self.packet)
        })
    }

    /// Replaces `picture` by the next one. False if there is none, until more is sent or for good.
    pub fn receive(&mut self) -> Result<bool, Rejected> {
        // SAFETY: both are live, and `&mut self` shows that no `Picture` borrows the frame.
        match unsafe { (self.api.avcodec_receive_frame)(self.context, self.frame) } {
            NEEDS_INPUT | END_OF_STREAM => Ok(false),
            status => check(status).map(|()| true),
        }
    }

    /// Forgets the stream so far, ready for a keyframe.
    pub fn flush(&mut self) {
        // SAFETY: the context is live and open.
        unsafe { (self.api.avcodec_flush_buffers)(self.context) }
    }

    pub fn picture(&self) -> Picture<'_> {
        // SAFETY: the frame is live, and changes only through `&mut self`.
        Picture(self.api, unsafe { &*self.frame })
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // SAFETY: each pointer is owned or null, and is not used again.
        unsafe {
            (self.api.av_frame_free)(&mut self.frame);
            (self.api.av_packet_free)(&mut self.packet);
            (self.api.avcodec_free_context)(&mut self.context);
        }
    }
}

fn check(status: c_int) -> Result<(), Rejected> {
    if status < 0 { Err(Rejected) } else { Ok(()) }
}

/// How a picture's samples are laid out and what they mean.
#[derive(Clone, Copy, PartialEq)]
pub struct Format {
    pub width: usize,
    pub height: usize,
    /// Matrix coefficients, numbered as in ITU-T H.273.
    pub matrix: i32,
    pub full_range: bool,
}

#[derive(Clone, Copy)]
pub struct Picture<'a>(&'static Api, &'a AVFrame);

impl<'a> Picture<'a> {
    pub fn label(self) -> i64 {
        self.1.pts
    }

    pub fn is_damaged(self) -> bool {
        self.1.flags & FLAG_CORRUPT != 0 || self.1.decode_error_flags != 0
    }

    pub fn is_interlaced(self) -> bool {
        self.1.flags & FLAG_INTERLACED != 0
    }

    pub fn is_intra(self) -> bool {
        self.1.picture_type == 1
    }

    pub fn is_b_frame(self) -> bool {
        self.1.picture_type == 3
    }

    pub fn format(self) -> Format {
        Format {
            width: self.1.width as usize,
            height: self.1.height as usize,
            matrix: self.1.colorspace,
            full_range: self.1.color_range == 2,
        }
    }

    /// Numbered as in ITU-T H.273.
    pub fn primaries_and_transfer(self) -> (i32, i32) {
        self.1.primaries_and_transfer.into()
    }

    /// How many times as wide as high a pixel is, if the bitstream says.
    pub fn pixel_aspect(self) -> Option<f64> {
        let [wide, high] = self.1.aspect;
        (wide > 0 && high > 0).then(|| f64::from(wide) / f64::from(high))
    }

    /// FFmpeg's name for the pixel format, such as `yuv420p10le`.
    pub fn pixel_format(self) -> &'static str {
        // SAFETY: any number is accepted; the result is null or a static C string.
        let name =
            unsafe { (self.0.av_get_pix_fmt_name)(self.1.format).as_ref().map(|name| CStr::from_ptr(name)) };
        name.and_then(|name| name.to_str().ok()).unwrap_or("none")
    }

    /// The base-2 logarithms of the horizontal and vertical subsampling of a plane.
    pub fn subsampling(self, plane: usize) -> (u32, u32) {
        let (mut x, mut y) = (0, 0);
        if matches!(plane, 1 | 2) {
            // SAFETY: any format is accepted, and both pointers are to live integers.
            unsafe { (self.0.av_pix_fmt_get_chroma_sub_sample)(self.1.format, &mut x, &mut y) };
        }
        (x as u32, y as u32)
    }

    /// The bytes of a plane and the distance between its rows.
    pub fn plane(self, plane: usize) -> Option<(&'a [u8], usize)> {
        let (data, stride) = (self.1.data[plane], usize::try_from(self.1.linesize[plane]).ok()?);
        let rows = self.format().height.div_ceil(1 << self.subsampling(plane).1);
        // SAFETY: a decoder allocates `linesize` bytes for each row of the coded picture, of which
        // this is the top left part, as `apply_cropping` moves `data` only within the padding it
        // adds. The frame's reference keeps the buffer alive.
        (!data.is_null()).then(|| (unsafe { slice::from_raw_parts(data, rows * stride) }, stride))
    }
}

/// libswscale's conversion to RGB of the same size.
pub struct RgbConverter {
    api: &'static Api,
    context: *mut c_void,
    /// Descriptions of the input and the output. They own no pixels.
    frames: [*mut AVFrame; 2],
    rgb24: c_int,
}

// SAFETY: the pointers are owned, and FFmpeg ties a context to no thread.
unsafe impl Send for RgbConverter {}

impl RgbConverter {
    pub fn new() -> Result<Self, Rejected> {
        let api = api();
        // SAFETY: every allocation is checked before use, and `Drop` accepts null.
        unsafe {
            let converter = Self {
                api,
                context: (api.sws_alloc_context)(),
                frames: [(api.av_frame_alloc)(), (api.av_frame_alloc)()],
                rgb24: (api.av_get_pix_fmt)(c"rgb24".as_ptr()),
            };
            if converter.context.is_null() || converter.frames.contains(&ptr::null_mut()) {
                return Err(Rejected);
            }
            check((api.av_opt_set_int)(converter.context, c"sws_flags".as_ptr(), SWS_BILINEAR, 0))?;
            Ok(converter)
        }
    }

    /// Writes rows `stride` bytes apart. `rgb` must end with `RGB_SLACK` bytes to spare.
    /// The colours are those of `format`.
    pub fn convert(
        &mut self,
        picture: Picture,
        format: Format,
        rgb: &mut [u8],
        stride: usize,
    ) -> Result<(), Rejected> {
        let Format { width, height, .. } = picture.format();
        assert!(stride >= 3 * width && rgb.len() >= height * stride + RGB_SLACK);
        // SAFETY: both frames are live, distinct and ours alone.
        let ([from, to], source) = (self.frames.map(|frame| unsafe { &mut *frame }), picture.1);
        // Primaries and transfer stay unspecified, so that no tone or gamut is mapped.
        for frame in [&mut *from, &mut *to] {
            (frame.width, frame.height, frame.flags) = (source.width, source.height, source.flags);
        }
        (from.data, from.linesize, from.format) = (source.data, source.linesize, source.format);
        (from.color_range, from.chroma_location) =
            (if format.full_range { 2 } else { source.color_range }, source.chroma_location);
        from.colorspace = if matches!(format.matrix, 0 | 3) { 2 } else { format.matrix };
        (to.data[0], to.format) = (rgb.as_mut_ptr(), self.rgb24);
        to.linesize[0] = c_int::try_from(stride).map_err(|_| Rejected)?;
        // SAFETY: `from` describes the borrowed picture, and the assertion shows that `to` fits.
        check(unsafe { (self.api.sws_scale_frame)(self.context, to, from) })
    }
}

impl Drop for RgbConverter {
    fn drop(&mut self) {
        // SAFETY: each pointer is owned or null, and is not used again.
        unsafe {
            self.frames.iter_mut().for_each(|frame| (self.api.av_frame_free)(frame));
            (self.api.sws_freeContext)(self.context);
        }
    }
}
